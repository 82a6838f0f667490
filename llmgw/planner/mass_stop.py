"""Whether a config would stop so many models that a person should approve it first."""

from dataclasses import replace

from llmgw.model.desired import Desired, NodeState
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import some
from llmgw.planner.plan import plan as make_plan


def mass_stop(desired: Desired, snapshot: Snapshot, plan: Plan | None = None) -> str | None:
    """Says so if the config would leave more than half of the served models, and more than one, with no replica.

    A revision is judged once. After it has been let through, nothing that it goes on to stop awaits approval.
    """
    cluster_state, slurm = snapshot.cluster_state, desired.slurm
    running = [
        (node.name, replica)
        for node in snapshot.nodes
        for replica in node.replicas
        if replica.state in (State.READY, State.STARTING)
    ]
    served = {replica.model for _, replica in running}
    if len(served) < 2:
        return None
    # Stops for an operator's drain, a window or Slurm's demand are not the config's doing, so plan without those.
    if not plan or cluster_state.drains or (slurm and (slurm.windows or slurm.pool)):
        fixed = replace(desired, slurm=slurm and replace(slurm, windows=(), pool=()))
        plan = make_plan(fixed, replace(snapshot, cluster_state=replace(cluster_state, drains={})))
    # The nodes that the config drains or lends do count, though their stops come only after `drain_grace`.
    emptied = {node.name for node in desired.nodes if node.state is NodeState.DRAINED}
    emptied.update(slurm.lent if slurm else ())
    stopped = {step.replica for step in plan.steps if isinstance(step, Stop)}
    stopped |= {replica.id for node, replica in running if node in emptied}
    spared = {replica.model for _, replica in running if replica.id not in stopped}
    spared |= {step.model for step in plan.steps if isinstance(step, Start)}
    spared |= {model.name for model in desired.models if model.min_replicas < 1 <= model.max_replicas}
    down = sorted(served - spared)
    passed = {*cluster_state.approved, *([cluster_state.attempted.revision] if cluster_state.attempted else [])}
    if len(down) > 1 and 2 * len(down) > len(served) and revision(desired) not in passed:
        return f"it would leave {len(down)} of the {len(served)} served models with no replica ({some(down, 8)})"
    return None
