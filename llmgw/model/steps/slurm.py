"""Steps that set up Slurm, lend nodes to it and take them back.

A node's hardware line and the moment at which it joins Slurm cannot be foreseen, so no prediction has them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmgw.model.codec import Time, always
from llmgw.model.slurm import SeenSlurm, Setup
from llmgw.model.steps.base import Prediction, Step, predicts
from llmgw.model.text import clock
from llmgw.protocol.slurm import DRAIN_REASON, SlurmNodeState


def _slurm_of(prediction: Prediction, step: Step) -> SeenSlurm:
    return prediction.nodes[step.node].slurm or SeenSlurm()


@dataclass(frozen=True, kw_only=True, slots=True)
class SlurmConfigure(Step):
    """Configures a machine in the Slurm that llmgw manages. If it is to run no daemon, stops those that it ran."""

    past = "configured"

    action: str = always("slurm_configure")
    controller: bool
    slurmd: bool
    containers: bool
    conf_server: str | None = always(None)
    files: Mapping[str, str] = field(default_factory=dict, metadata={"always": True})
    head: str | None = None
    key_from: str | None = None  # the node whose munge key it gets. None: it makes one, if it runs a daemon
    digest: str

    @property
    def detail(self) -> str:
        parts = {"controller": self.controller, "slurmd": self.slurmd, "containers": self.containers}
        return ", ".join(part for part, on in parts.items() if on) or "off"


@predicts(SlurmConfigure)
def _configure(prediction: Prediction, step: SlurmConfigure) -> None:
    seen = _slurm_of(prediction, step)
    lines = (line for text in step.files.values() for line in text.splitlines())
    setup = Setup(
        digest=step.digest,
        controller=step.controller,
        slurmd=step.slurmd,
        head=step.head,
        plugstack="plugstack.conf" in step.files,
        key=(seen.setup and seen.setup.key) or "predicted",
        listed=tuple(line for line in lines if line.startswith("NodeName=")),
        at=prediction.now,
    )
    wanted = prediction.desired.slurm and prediction.desired.slurm.containers
    containers = f"pyxis {wanted.pyxis.version}, enroot {wanted.enroot.version}" if wanted else seen.containers
    seen = replace(seen, setup=setup, failed=None, containers=containers)
    prediction.change(step.node, slurm=seen if step.slurmd else replace(seen, state=None, reason=None, jobs=0))


@dataclass(frozen=True, kw_only=True, slots=True)
class Lend(Step):
    """Lifts llmgw's drain."""

    past = "lent"

    action: str = always("lend")
    reserve_from: Time | None = None  # Slurm starts no job that would run past this
    forget: bool = False  # llmgw no longer manages this node in Slurm

    @property
    def detail(self) -> str:
        return "to Slurm" + (f", reserved from {clock(self.reserve_from)}" if self.reserve_from else "")


@predicts(Lend)
def _lend(prediction: Prediction, step: Lend) -> None:
    seen = _slurm_of(prediction, step)
    state = SlurmNodeState(seen.state, seen.reason, seen.jobs)
    if state.ours or state.absent:
        seen = replace(seen, state="MIXED" if state.busy else "IDLE", reason=None)
    seen = replace(seen, drained=False, reclaimed_at=None, requeued_at=None, reserved_from=step.reserve_from)
    prediction.change(step.node, slurm=seen)


@dataclass(frozen=True, kw_only=True, slots=True)
class Reclaim(Step):
    """Drains the node in Slurm."""

    past = "reclaimed"

    action: str = always("reclaim")
    withdraw: bool = True  # also withdraw any offer to lend the node


@predicts(Reclaim)
def _reclaim(prediction: Prediction, step: Reclaim) -> None:
    seen = _slurm_of(prediction, step)
    if SlurmNodeState(seen.state, seen.reason, seen.jobs).takes_jobs:
        seen = replace(seen, state=f"{seen.state}+DRAIN", reason=DRAIN_REASON, drained=True)
    if step.withdraw:
        seen = replace(seen, offered_at=None, reclaimed_at=prediction.now)
    prediction.change(step.node, slurm=replace(seen, reserved_from=None))


@dataclass(frozen=True, kw_only=True, slots=True)
class Offer(Step):
    """Marks a node of the pool as the one to lend, so that later plans choose the same node."""

    past = "offered"

    action: str = always("offer")


@predicts(Offer)
def _offer(prediction: Prediction, step: Offer) -> None:
    prediction.change(step.node, slurm=replace(_slurm_of(prediction, step), offered_at=prediction.now))


@dataclass(frozen=True, kw_only=True, slots=True)
class Requeue(Step):
    """Puts the Slurm jobs that still run on the node back in the queue."""

    past = "requeued"

    action: str = always("requeue")


@predicts(Requeue)
def _requeue(prediction: Prediction, step: Requeue) -> None:
    seen = replace(_slurm_of(prediction, step), state="IDLE+DRAIN", jobs=0, jobs_end=None, requeued_at=prediction.now)
    prediction.change(step.node, slurm=seen)
