"""Plans that empty the fleet, or one node of it."""

from dataclasses import replace

from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Plan, Why
from llmgw.model.slurm import Slurm
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.base import Step
from llmgw.model.steps.jobs import Collect, Conclude, Promote, Replicate
from llmgw.model.steps.slurm import Lend, SlurmConfigure
from llmgw.planner.plan import plan
from llmgw.protocol.slurm import OWN_REASON


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs. A site's own Slurm gets its nodes back."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    managed, reason = not desired.slurm or desired.slurm.managed, "destroy was asked for"
    bare = replace(desired, nodes=nodes, models=(), jobs=(), commit=None, slurm=Slurm(managed))
    in_site_slurm = {seen.name: seen for seen in snapshot.nodes if seen.slurm and not (managed and seen.slurm.setup)}
    without_slurm = tuple(replace(seen, slurm=None) if seen.name in in_site_slurm else seen for seen in snapshot.nodes)
    empty = plan(
        bare,
        replace(snapshot, nodes=without_slurm, cluster_state=replace(snapshot.cluster_state, drains={}, pause=None)),
    )
    steps: list[Step] = [
        step if isinstance(step, Conclude | Collect) else replace(step, reason=reason) for step in empty.steps
    ]
    for name, seen in sorted(in_site_slurm.items()):
        assert seen.slurm
        marked = seen.slurm.drained or seen.slurm.reserved_from or seen.slurm.sharing
        marked = marked or (seen.slurm.reason or "").startswith(OWN_REASON)
        if seen.reachable and marked:
            after = tuple(step.id for step in empty.steps if step.node == name)
            steps.append(Lend(id=len(steps) + 1, node=name, after=after, reason=reason, forget=True))
    return replace(empty, steps=tuple(steps))


def plan_drain(name: str, desired: Desired, snapshot: Snapshot) -> Plan:
    """Of the whole plan, only what empties this node. Its steps keep their ids."""
    whole = plan(desired, snapshot)
    models = {desired.aliased.get(each.model, each.model) for each in snapshot.node_named[name].replicas if each.live}
    waiting = (
        wait
        for wait in whole.waiting
        if (wait.kind, wait.name) == ("node", name) or (wait.name in models and wait.code is Why.STARTING)
    )
    return replace(
        whole,
        steps=whole.needed_for(
            lambda step: step.node == name and not isinstance(step, SlurmConfigure | Collect | Promote | Replicate)
        ),
        waiting=tuple(waiting),
    )
