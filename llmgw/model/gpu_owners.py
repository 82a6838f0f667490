"""Who has each GPU, for `status`, the page and the GPU-hours."""

from enum import StrEnum

from llmgw.model.slurm import Loan, Phase
from llmgw.model.snapshot import SeenGpu, SeenNode


class Use(StrEnum):
    SERVING = "serving"
    TRAINING = "training"
    SLURM = "slurm"
    IDLE = "idle"


def is_slurms(seen: SeenNode, gpu: SeenGpu, loan: Loan | None) -> bool:
    """Whether Slurm has it now, whether or not a job uses it."""
    slurm = seen.slurm
    if not (loan and slurm):
        return False
    if slurm.sharing and (gpus := slurm.gpus):
        is_open = slurm.node_state.takes_jobs and gpu.uuid in gpus.known and gpu.uuid not in gpus.held
        return gpu.uuid in gpus.taken or (is_open and gpu.index in loan.lent_gpus)
    return loan.phase is Phase.LENT or bool(slurm.jobs)


def users(seen: SeenNode, gpu: SeenGpu, loan: Loan | None) -> list[tuple[Use, str]]:
    """What the GPU is used for, each with the name of the model or job. It is never empty."""
    found = [(Use.SERVING, each.model) for each in seen.replicas if each.live and gpu.index in each.gpus]
    found += [(Use.TRAINING, each.job) for each in seen.trainers if each.live and gpu.index in each.gpus]
    return found or [(Use.SLURM if is_slurms(seen, gpu, loan) else Use.IDLE, "")]
