"""Steps that set up Slurm, lend nodes to it and take them back.

A node's hardware line and the moment at which it joins Slurm cannot be foreseen, so no prediction has them.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from llmgw.model.codec import Time, always
from llmgw.model.slurm import SeenSlurm, Setup, SlurmGpus
from llmgw.model.steps.base import Prediction, Step, predicts
from llmgw.model.text import clock, gpu_list
from llmgw.protocol.slurm import DRAIN_REASON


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
    seen = _opened(_holding(_slurm_of(prediction, step), ()), step.reserve_from)
    prediction.change(step.node, slurm=replace(seen, reclaimed_at=None, requeued_at=None))


def _opened(seen: SeenSlurm, reserve_from: float | None) -> SeenSlurm:
    state = seen.node_state
    if state.ours or state.absent:
        seen = replace(seen, state="MIXED" if state.busy or seen.sharing else "IDLE", reason=None)
    return replace(seen, drained=False, reserved_from=reserve_from, fenced=False)


def _holding(seen: SeenSlurm, uuids: tuple[str, ...]) -> SeenSlurm:
    """A GPU that a job has is not held until that job ends."""
    if not (uuids or seen.sharing):
        return seen
    gpus = seen.gpus or SlurmGpus()
    held = tuple(uuid for uuid in uuids if uuid not in gpus.taken)
    gpus = replace(gpus, held=held, pending=len(uuids) - len(held), untidy=False)
    state = seen.state if uuids or seen.jobs else seen.state and re.sub("MIXED|ALLOCATED", "IDLE", seen.state)
    return replace(seen, state=state, gpus=gpus, sharing=bool(uuids), acquiring_at=None, preempted=())


@dataclass(frozen=True, kw_only=True, slots=True)
class Hold(Step):
    """Has placeholder jobs hold these GPUs for llmgw, and lends the others. With no GPUs, it ends those jobs."""

    past = "held"

    action: str = always("hold")
    gpus: tuple[int, ...] = always(())
    reserve_from: Time | None = None
    digest: str = ""

    @property
    def detail(self) -> str:
        reserved = f", reserved from {clock(self.reserve_from)}" if self.reserve_from else ""
        return f"{gpu_list(self.gpus)} for llmgw, the rest to Slurm{reserved}" if self.gpus else "no placeholder jobs"

    @property
    def purpose(self) -> Hashable:
        return self.gpus


@predicts(Hold)
def _hold(prediction: Prediction, step: Hold) -> None:
    seen = _holding(_slurm_of(prediction, step), prediction.nodes[step.node].uuids_of(step.gpus))
    if step.gpus:
        short_since = (seen.short_since or prediction.now) if seen.gpus and seen.gpus.pending else None
        seen = replace(_opened(seen, step.reserve_from), hold_failed=None, short_since=short_since)
    prediction.change(step.node, slurm=seen)


@dataclass(frozen=True, kw_only=True, slots=True)
class Reclaim(Step):
    """Drains the node in Slurm."""

    past = "reclaimed"

    action: str = always("reclaim")
    withdraw: bool = True  # also withdraw any offer to lend the node
    fence: bool = False  # reserve the node, since its drain is not llmgw's


@predicts(Reclaim)
def _reclaim(prediction: Prediction, step: Reclaim) -> None:
    seen = _slurm_of(prediction, step)
    if seen.node_state.takes_jobs:
        seen = replace(seen, state=f"{seen.state}+DRAIN", reason=DRAIN_REASON, drained=True)
    if step.withdraw:
        seen = replace(seen, offered_at=None, reclaimed_at=prediction.now)
    reserved_from = prediction.now if step.fence else None
    prediction.change(step.node, slurm=replace(seen, reserved_from=reserved_from, fenced=step.fence, acquiring_at=None))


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
    """Puts the Slurm jobs that still run on these GPUs, or else on the node, back in the queue."""

    past = "requeued"

    action: str = always("requeue")
    gpus: tuple[int, ...] = ()

    @property
    def detail(self) -> str:
        return gpu_list(self.gpus) if self.gpus else ""


@predicts(Requeue)
def _requeue(prediction: Prediction, step: Requeue) -> None:
    seen = replace(_slurm_of(prediction, step), requeued_at=prediction.now)
    freed = prediction.nodes[step.node].uuids_of(step.gpus)
    if freed and (gpus := seen.gpus):
        taken = tuple(uuid for uuid in gpus.taken if uuid not in freed)
        pending = max(gpus.pending - len(freed), 0)
        seen = replace(seen, gpus=replace(gpus, held=gpus.held + freed, taken=taken, pending=pending))
    else:
        seen = replace(seen, state="IDLE+DRAIN", jobs=0, jobs_end=None, gpus=seen.gpus and replace(seen.gpus, taken=()))
    prediction.change(step.node, slurm=seen)
