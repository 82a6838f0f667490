"""What a node reports of Slurm once a step has succeeded. Its hardware and its joining cannot be foreseen."""

from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import Lend, Offer, Reclaim, SlurmConfigure, Step
from llmgw.model.slurm import SeenSlurm, Setup
from llmgw.protocol.slurm import DRAIN_REASON, SlurmNodeState


def slurm_after(desired: Desired, seen: SeenSlurm, step: Step, now: float) -> SeenSlurm:
    standing = SlurmNodeState(seen.state, seen.reason, seen.jobs)
    if isinstance(step, SlurmConfigure):
        return _configured(desired, seen, step, now)
    if isinstance(step, Offer):
        return replace(seen, offered_at=now)
    if isinstance(step, Lend):
        if standing.ours or standing.absent:
            seen = replace(seen, state="MIXED" if standing.busy else "IDLE", reason=None)
        return replace(seen, drained=False, reclaimed_at=None, requeued_at=None, reserved_from=step.reserve_from)
    if isinstance(step, Reclaim):
        if standing.takes_jobs:
            seen = replace(seen, state=f"{seen.state}+DRAIN", reason=DRAIN_REASON, drained=True)
        if step.withdraw:
            seen = replace(seen, offered_at=None, reclaimed_at=now)
        return replace(seen, reserved_from=None)
    return replace(seen, state="IDLE+DRAIN", jobs=0, jobs_end=None, requeued_at=now)


def _configured(desired: Desired, seen: SeenSlurm, step: SlurmConfigure, now: float) -> SeenSlurm:
    lines = (line for text in step.files.values() for line in text.splitlines())
    setup = Setup(
        digest=step.digest,
        controller=step.controller,
        slurmd=step.slurmd,
        head=step.head,
        plugstack="plugstack.conf" in step.files,
        key=(seen.setup and seen.setup.key) or "predicted",
        listed=tuple(line for line in lines if line.startswith("NodeName=")),
        at=now,
    )
    wanted = desired.slurm and desired.slurm.containers
    containers = f"pyxis {wanted.pyxis.version}, enroot {wanted.enroot.version}" if wanted else seen.containers
    seen = replace(seen, setup=setup, failed=None, containers=containers)
    return seen if step.slurmd else replace(seen, state=None, reason=None, jobs=0)
