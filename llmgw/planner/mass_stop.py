"""Whether a config would take down so much that a person should say so first."""

from dataclasses import replace

from llmgw.model.desired import Desired, NodeState
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import some
from llmgw.planner.plan import plan as make_plan


def mass_stop(desired: Desired, snapshot: Snapshot, plan: Plan | None = None) -> str | None:
    """What it would do, if that is to leave more than half of the served models, and more than one, with no replica.

    A revision is judged once. After it was let through, whatever it goes on to stop is never held.
    """
    running = [(n.name, r) for n in snapshot.nodes for r in n.replicas if r.state in (State.READY, State.STARTING)]
    served, cluster_state = {replica.model for _, replica in running}, snapshot.cluster_state
    if len(served) < 2:
        return None
    passed = {*cluster_state.approved, *([cluster_state.attempted.revision] if cluster_state.attempted else [])}
    # An operator's drain is not the config's doing. One in the config is, though its stops come only after the grace.
    # Nor is what a window or Slurm's demand does.
    slurm = desired.slurm
    if not plan or cluster_state.drains or (slurm and (slurm.windows or slurm.pool)):
        fixed = replace(desired, slurm=slurm and replace(slurm, windows=(), pool=()))
        plan = make_plan(fixed, replace(snapshot, cluster_state=replace(cluster_state, drains={})))
    steps = plan.steps
    drained = {node.name for node in desired.nodes if node.state is NodeState.DRAINED} | set(
        slurm.lent if slurm else ()
    )
    to_stop = {step.replica for step in steps if isinstance(step, Stop)} | {
        r.id for node, r in running if node in drained
    }
    kept = {r.model for _, r in running if r.id not in to_stop} | {
        step.model for step in steps if isinstance(step, Start)
    }
    down = sorted(
        served - kept - {model.name for model in desired.models if model.min_replicas < 1 <= model.max_replicas}
    )
    if len(down) > 1 and 2 * len(down) > len(served) and revision(desired) not in passed:
        return f"it would leave {len(down)} of the {len(served)} served models with no replica ({some(down, 8)})"
    return None
