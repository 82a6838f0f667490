"""Whether a config would stop so many models that a person should approve it first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from llmgw.model.changes import Settings
from llmgw.model.desired import Desired, Model, NodeState
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.settings import config_settings
from llmgw.model.snapshot import SeenReplica, Snapshot, State
from llmgw.model.steps.replicas import Start, Stop
from llmgw.model.text import some
from llmgw.planner.plan import plan as make_plan


def mass_stop(desired: Desired, snapshot: Snapshot, plan: Plan | None = None) -> str | None:
    """Says so if clients would lose more than half of the models that are served, and more than one.

    A revision is judged once. After it has been let through, nothing that it goes on to stop awaits approval.
    """
    cluster_state = snapshot.cluster_state
    running = [
        (node.name, replica)
        for node in snapshot.nodes
        if node.name in desired.node_named or node.silent_since is None  # else it is out of clients' reach already
        for replica in node.replicas
        if replica.state in (State.READY, State.STARTING) and not replica.orphan
    ]
    served = {replica.model for _, replica in running}
    recorded = cluster_state.settings.subjects if cluster_state.settings else {}
    on_demand = {
        subject.removeprefix("model/")
        for subject, settings in recorded.items()
        if subject.startswith("model/") and settings.get("replicas.min") == 0
    }
    if len(served | on_demand) < 2:
        return None
    lost = served - _still_running(desired, snapshot, plan, running) if served else set()
    lost |= _unwakeable(on_demand, recorded, desired, snapshot) if on_demand else set()
    lost.difference_update(name for upstream in desired.upstreams for name in upstream.names)
    # Many models that sleep must not hide the loss of those that run.
    for among in served, served | on_demand:
        if len(down := sorted(among & lost)) > 1 and 2 * len(down) > len(among):
            harm = f"it would leave {len(down)} of the {len(among)} served models with no replica ({some(down, 8)})"
            passed = {*cluster_state.approved, cluster_state.attempted and cluster_state.attempted.revision}
            return None if revision(desired) in passed else harm
    return None


def _still_running(
    desired: Desired, snapshot: Snapshot, plan: Plan | None, running: Sequence[tuple[str, SeenReplica]]
) -> set[str]:
    """The names under which a replica would answer."""
    cluster_state, slurm = snapshot.cluster_state, desired.slurm
    served = {replica.model for _, replica in running}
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
    return {name for model in desired.models if model.name in spared for name in model.names}


def _unwakeable(names: set[str], recorded: Mapping[str, Settings], desired: Desired, snapshot: Snapshot) -> set[str]:
    """Of these models that scale to zero, those that the config takes away, or leaves nowhere to start."""
    kept = [model for model in desired.models if model.max_replicas and not names.isdisjoint(model.names)]
    gone = names.difference(*(model.names for model in kept))
    # It answers for a model that fits nowhere only if it has changed that model, or the nodes.
    now = config_settings(desired).subjects
    changed = {subject for subject in {*now, *recorded} if now.get(subject) != recorded.get(subject)}
    nodes_changed = any(subject.startswith("node/") for subject in changed)
    if not (suspects := [model for model in kept if nodes_changed or f"model/{model.name}" in changed]):
        return gone
    nodes = (replace(node, replicas=tuple(r for r in node.replicas if r.model not in names)) for node in snapshot.nodes)
    asleep = replace(snapshot, nodes=tuple(nodes), cluster_state=replace(snapshot.cluster_state, demand={}, drains={}))
    nowhere = make_plan(desired, asleep).unwakeable
    return gone.union(*(model.names for model in suspects if model.name in nowhere))


def _gpus(name: str, snapshot: Snapshot) -> int:
    return len(seen.gpus) if (seen := snapshot.node_named.get(name)) else 0


def _awake(model: Model) -> Model:
    return replace(model, min_replicas=1) if model.min_replicas < 1 <= model.max_replicas else model
