"""The one function that decides."""

from dataclasses import replace

from llmgw.model.desired import Desired, NodeState
from llmgw.model.plan import Plan, Why
from llmgw.model.snapshot import FleetRecord, Snapshot
from llmgw.planner.board import Board
from llmgw.planner.draft import Draft
from llmgw.planner.models import plan_models
from llmgw.planner.nodes import plan_drains, report_nodes


def plan(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps from what is to what the config asks. "Now" is when the snapshot was taken."""
    draft = Draft(desired, snapshot, Board(desired, snapshot))
    plan_models(draft)
    plan_drains(draft)
    report_nodes(draft, snapshot)
    script, commit = draft.script, desired.commit
    return Plan(
        commit=commit.sha if commit and not commit.dirty else None,
        steps=tuple(script.steps),
        waiting=tuple(sorted(script.waiting, key=lambda wait: (wait.kind, wait.name, wait.code))),
        warnings=tuple(dict.fromkeys([*desired.warnings, *script.warnings])),
        forget=tuple(sorted(draft.census.forget)),
    )


def plan_destroy(desired: Desired, snapshot: Snapshot) -> Plan:
    """The steps to a fleet on which nothing of llmgw's runs."""
    nodes = tuple(replace(node, state=NodeState.READY) for node in desired.nodes)
    empty = plan(replace(desired, nodes=nodes, models=(), commit=None), replace(snapshot, record=FleetRecord()))
    return replace(empty, steps=tuple(replace(step, reason="destroy was asked for") for step in empty.steps))


def plan_drain(name: str, desired: Desired, snapshot: Snapshot) -> Plan:
    """Of the whole plan, only what empties this node. Its steps keep their ids."""
    whole = plan(desired, snapshot)
    models = {replica.model for replica in snapshot.node_named[name].replicas if replica.live}
    waiting = (
        w
        for w in whole.waiting
        if (w.name, w.code) == (name, Why.DRAIN_GRACE) or (w.name in models and w.code is Why.STARTING)
    )
    return replace(whole, steps=whole.needed_for(lambda step: step.node == name), waiting=tuple(waiting))
