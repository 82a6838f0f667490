"""Whether a config would stop so many models that a person should approve it first."""

from collections import Counter
from dataclasses import replace
from math import inf

from llmgw.model.desired import Desired, Model, NodeState
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import some
from llmgw.planner.plan import plan as make_plan


def mass_stop(desired: Desired, snapshot: Snapshot, plan: Plan | None = None) -> str | None:
    """Says so if clients would lose more than half of the models that are served, and more than one.

    A revision is judged once. After it has been let through, nothing that it goes on to stop awaits approval.
    """
    cluster_state, slurm = snapshot.cluster_state, desired.slurm
    running = [
        (node.name, replica)
        for node in snapshot.nodes
        if node.name in desired.node_named or node.silent_since is None  # else it is out of clients' reach already
        for replica in node.replicas
        if replica.state in (State.READY, State.STARTING) and not replica.orphan
    ]
    served = {replica.model for _, replica in running}
    if len(served) < 2:
        return None
    # The config does not answer for an operator's drain, for a window or for Slurm's demand, so plan without those.
    # A model that scales to zero is not lost by sleeping, as long as it could be woken.
    models = tuple(_awake(model) if served.intersection(model.names) else model for model in desired.models)
    if not plan or cluster_state.drains or (slurm and (slurm.windows or slurm.pool)) or models != desired.models:
        fixed = replace(desired, models=models, slurm=slurm and replace(slurm, windows=(), pool=()))
        plan = make_plan(fixed, replace(snapshot, cluster_state=replace(cluster_state, drains={})))
    # It does answer for the nodes that it removes, drains or lends, though stops there come late or never.
    staying = {node.name for node in desired.nodes if node.state is not NodeState.DRAINED}
    loans = {name: plan.slurm.nodes[name] for name in slurm.lent} if slurm else {}
    staying.difference_update(
        name for name in loans if slurm and slurm.lent_gpus.get(name, inf) >= _gpus(name, snapshot)
    )
    lent_gpus = {(name, index) for name, loan in loans.items() for index in loan.lent_gpus}
    stopped = {step.replica for step in plan.steps if isinstance(step, Stop)}
    stopped |= {r.id for node, r in running if any((node, index) in lent_gpus for index in r.gpus)}
    parts_left = Counter((r.model, r.id, r.parts) for node, r in running if node in staying and r.id not in stopped)
    spared = {model for (model, _, parts), left in parts_left.items() if left >= parts}
    spared |= {step.model for step in plan.steps if isinstance(step, Start)}
    answered = {name for model in desired.models if model.name in spared for name in model.names}
    answered.update(name for upstream in desired.upstreams for name in upstream.names)
    down = sorted(served - answered)
    passed = {*cluster_state.approved, *([cluster_state.attempted.revision] if cluster_state.attempted else [])}
    if len(down) > 1 and 2 * len(down) > len(served) and revision(desired) not in passed:
        return f"it would leave {len(down)} of the {len(served)} served models with no replica ({some(down, 8)})"
    return None


def _gpus(name: str, snapshot: Snapshot) -> int:
    return len(seen.gpus) if (seen := snapshot.node_named.get(name)) else 0


def _awake(model: Model) -> Model:
    return replace(model, min_replicas=1) if model.min_replicas < 1 <= model.max_replicas else model
