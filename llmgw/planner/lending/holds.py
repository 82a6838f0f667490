"""The steps that hold GPUs for llmgw on a node that lends only some. They come after every start and stop."""

from llmgw.model.plan import Wait, Why
from llmgw.model.slurm import Phase, SlurmGpus
from llmgw.model.steps.jobs import Train
from llmgw.model.steps.replicas import Start
from llmgw.model.steps.slurm import Hold, SlurmConfigure
from llmgw.model.text import count
from llmgw.planner.builder import PlanBuilder
from llmgw.planner.lending.gpu_split import GpuSplit
from llmgw.planner.lending.handover import wait_for_jobs
from llmgw.planner.lending.lend_state import Lending, LendState


def hold_gpus(lending: Lending, builder: PlanBuilder) -> None:
    for node in lending.nodes:
        host = node.host
        if not host.seen.reachable or node.phase is Phase.UNKNOWN:
            continue
        if node.refusal:
            _report_refusal(lending, node, builder)
        if node.split and node.gpus:
            _hold(lending, node, node.split, builder)
        elif node.seen.sharing and not (node.lend or node.in_slurm.busy):
            builder.add(Hold, builder.gates.get(host, ()), node=host.name, reason="llmgw has the whole node again")


def _report_refusal(lending: Lending, node: LendState, builder: PlanBuilder) -> None:
    """A node of llmgw's own Slurm gets its files a moment after a setup."""
    again = lending.retries_hold_at(node)
    joining = lending.now < lending.joined_at and not lending.now < again
    code, until = (Why.SLURM_UNKNOWN, lending.joined_at) if joining else (Why.SLURM_GPUS, again)
    reason = f"its GPUs are not lent: {node.refusal}"
    builder.waiting.append(Wait("node", node.host.name, code, reason, until if until > lending.now else None))


def _hold(lending: Lending, node: LendState, split: GpuSplit, builder: PlanBuilder) -> None:
    host, seen, gpus = node.host, node.seen, node.seen.gpus or SlurmGpus()
    if node.in_slurm.theirs:
        return
    stops = set(builder.stops[host])
    own = [step for step in builder.steps if step.node == host.name]
    stopped = {step.subject for step in own if step.id in stops}
    work = [(each.id, each.gpus) for each in host.seen.replicas if each.live]
    work += [(each.job, each.gpus) for each in host.seen.trainers if each.live]
    staying = {index for name, indexes in work if name not in stopped for index in indexes} & split.known
    if staying - split.keep - split.held or not split.keep:
        return  # the node stays drained until that work has left
    reserve_from = lending.reserve_from(node)
    is_due = (
        split.held - split.keep - staying
        or gpus.pending != len(split.missing)
        or host in builder.gates
        or not (seen.sharing and node.in_slurm.takes_jobs)
        or (node.in_slurm.absent or gpus.untidy or seen.acquiring_at is not None)
        or reserve_from != seen.reserved_from
    )
    if is_due:
        # A start on a GPU that is not held counts on the drain, which this step lifts.
        starts = (step.id for step in own if isinstance(step, Start | Train) and not _is_held(step, split))
        setups = (step.id for step in builder.steps if isinstance(step, SlurmConfigure))
        after = () if node.acquiring else (*builder.gates.get(host, ()), *stops, *starts, *setups)
        reason = f"{node.why}, with {count(node.gpus or 0, 'GPU')}"
        terms = {"gpus": tuple(sorted(split.keep)), "reserve_from": reserve_from, "digest": lending.hold_digest}
        builder.add(Hold, after, node=host.name, reason=reason, **terms)
    elif split.missing:
        wanted = f"llmgw waits for {count(len(split.missing), 'GPU')} ({gpus.why_pending})"
        wait_for_jobs(lending, node, builder, wanted, tuple(sorted(split.missing & split.taken)))


def _is_held(step: Start | Train, split: GpuSplit) -> bool:
    return bool(split.held) and split.held.issuperset(step.gpus)
