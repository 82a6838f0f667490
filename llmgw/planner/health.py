"""The fleet's health: the one verdict that `status`, the page, the metrics and the notifications show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from llmgw.model.codec import Time, always
from llmgw.model.desired import Desired, Model, Node
from llmgw.model.plan import Plan, Wait, Why
from llmgw.model.snapshot import ClusterState, SeenNode, Snapshot, State, ready_counts
from llmgw.model.text import count

_ON_ITS_WAY = Why.STARTING, Why.ROLLOUT, Why.SOAK, Why.TURN, Why.DRAIN_GRACE, Why.SLURM_JOBS, Why.SLURM_QUEUE


class Level(StrEnum):
    """From the worst to the best. docs/reference/monitoring.md explains each."""

    UNKNOWN = "unknown"
    DOWN = "down"
    DEGRADED = "degraded"
    CHANGING = "changing"
    HEALTHY = "healthy"


@dataclass(frozen=True)
class Condition:
    """Something that keeps the fleet from being healthy."""

    code: str
    kind: str  # "fleet", "config", "node", "model" or "job"
    name: str
    level: Level
    message: str  # what is wrong, and after a colon, why

    @property
    def headline(self) -> str:
        return self.message.partition(": ")[0]


@dataclass(frozen=True)
class Health:
    level: Level
    summary: str
    as_of: Time
    in_sync: bool  # every model is known to run as the config asks
    conditions: tuple[Condition, ...] = always(())  # the worst first

    @classmethod
    def unknown(cls, code: str, message: str, as_of: Time) -> "Health":
        condition = Condition(code, "fleet", "", Level.UNKNOWN, message)
        return cls(Level.UNKNOWN, condition.headline, as_of, False, (condition,))


def health(desired: Desired, snapshot: Snapshot, plan: Plan, *, unattended: bool = False) -> Health:
    """`unattended` says that nothing holds the lease, so that nothing will carry out the plan."""
    waits: dict[tuple[str, str], list[Wait]] = defaultdict(list)
    for wait in plan.waiting:
        waits[wait.kind, wait.name].append(wait)
    found = list(_config_conditions(snapshot.cluster_state))
    if desired.nodes and not any(node.reachable for node in snapshot.nodes):
        found.append(_nothing_reachable(snapshot.nodes))
    else:
        ready = ready_counts(snapshot, desired.aliased)
        lost_on = {r.model: node.name for node in snapshot.nodes if not node.reachable for r in node.replicas if r.live}
        for model in desired.models:
            found += _model_conditions(model, ready[model.name], waits["model", model.name], lost_on.get(model.name))
        for name, why in plan.unwakeable.items():
            message = f"{name} has scaled to zero, and cannot be woken: {why}"
            found.append(Condition("model_unwakeable", "model", name, Level.DEGRADED, message))
        found += _failing_models(snapshot, ready, desired.aliased)
        for seen in snapshot.nodes:
            if seen.occupants and seen.name not in desired.node_named:
                message = f"{seen.name} left cluster.yaml while it ran something: `llmgw plan` says what to do"
                found.append(Condition("node_removed", "node", seen.name, Level.DEGRADED, message))
        for node in desired.nodes:
            found += _node_conditions(node, waits["node", node.name], snapshot, desired.policy.lost_after)
        for wait in plan.waiting:
            if wait.code is Why.FAILED:
                message = f"the job {wait.name} failed: {wait.reason}"
                found.append(Condition("job_failed", "job", wait.name, Level.DEGRADED, message))
        if plan.steps:
            message = f"{count(len(plan.steps), 'step')} to take"
            message += ", and no controller or `llmgw apply` is running" * unattended
            found.append(
                Condition("steps_pending", "fleet", "", Level.DEGRADED if unattended else Level.CHANGING, message)
            )
    found.sort(key=lambda condition: list(Level).index(condition.level))
    level = found[0].level if found else Level.HEALTHY
    in_sync = plan.in_sync and level is not Level.UNKNOWN and all(condition.kind != "model" for condition in found)
    return Health(level, _summary(found), snapshot.taken_at, in_sync, tuple(found))


def _summary(conditions: Sequence[Condition]) -> str:
    headlines = [condition.headline for condition in conditions]
    return "; ".join(headlines[:2]) + (f"; and {len(headlines) - 2} more" if len(headlines) > 2 else "") or "in sync"


def _nothing_reachable(nodes: Sequence[SeenNode]) -> Condition:
    example = next((f": {node.name}: {node.error}" for node in nodes if node.error), "")
    return Condition("fleet_unreachable", "fleet", "", Level.UNKNOWN, f"no node is reachable{example}")


def _config_conditions(state: ClusterState) -> Iterator[Condition]:
    if state.pause:
        yield Condition("paused", "fleet", "", Level.DEGRADED, f"the controller is paused: by {state.pause.by}")
    if not (fetched := state.fetched):
        return
    name = fetched.revision or "the config"
    if fetched.error:
        yield Condition("fetch_failed", "config", "", Level.DEGRADED, fetched.error)
    if fetched.blocked:
        yield Condition("standstill", "config", "", Level.DEGRADED, fetched.blocked)
    if fetched.rejected:
        yield Condition("commit_rejected", "config", name, Level.DEGRADED, f"{name} is rejected: {fetched.rejected}")
    elif fetched.awaiting_approval:
        message = f"{name} is awaiting `llmgw approve`: {fetched.awaiting_approval}"
        yield Condition("commit_held", "config", name, Level.DEGRADED, message)
    elif fetched.revision and state.attempted and fetched.revision != state.attempted.revision:
        yield Condition("commit_pending", "config", name, Level.CHANGING, f"{name} is not the target revision yet")


def _model_conditions(model: Model, ready: int, waits: Sequence[Wait], lost_on: str | None) -> Iterator[Condition]:
    """`lost_on` is an unreachable node that had a replica of the model."""
    name, wanted = model.name, model.min_replicas
    stuck = [wait for wait in waits if wait.code not in _ON_ITS_WAY]
    wait = next(iter(stuck or waits), None)
    none_ready = Level.DEGRADED if model.fallback else Level.DOWN
    level = Level.DEGRADED if ready else none_ready
    if parked := next((wait for wait in stuck if wait.code is Why.PARKED), None):
        yield Condition("model_parked", "model", name, level, f"{name} is parked: {parked.reason}")
    elif ready < wanted:
        has = f"{name} has {ready} of {wanted} replicas"
        if wait and stuck:
            yield Condition("model_short", "model", name, level, f"{has}: {wait.reason}")
        elif lost_on:
            yield Condition("model_short", "model", name, level, f"{has}: {lost_on}, where it runs, does not answer")
        else:
            level = Level.CHANGING if ready else none_ready
            yield Condition("model_starting", "model", name, level, f"{has}: {wait.reason}" if wait else has)
    elif wait and wait.code is Why.HALTED:
        yield Condition("rollout_halted", "model", name, level, f"the rollout of {name} has halted: {wait.reason}")
    elif wait:
        level = level if stuck else Level.CHANGING
        yield Condition("model_waiting", "model", name, level, f"{name} is waiting: {wait.reason}")


def _failing_models(snapshot: Snapshot, ready: Mapping[str, int], aliased: Mapping[str, str]) -> Iterator[Condition]:
    """Models with replicas that are ready, and that a gateway has found to fail every request, or to answer none."""
    for name, causes in _reported(snapshot, snapshot.cluster_state.failing, aliased).items():
        level = Level.DEGRADED if len(causes) < ready[name] else Level.DOWN
        yield Condition("model_failing", "model", name, level, f"{name} answers with errors: {causes[0]}")
    for name, causes in _reported(snapshot, snapshot.cluster_state.silent, aliased).items():
        message = f"{name} hangs, or is taken up by a long request: {causes[0]}"
        yield Condition("model_silent", "model", name, Level.DEGRADED, message)


def _reported(snapshot: Snapshot, reports: Mapping[str, str], aliased: Mapping[str, str]) -> dict[str, list[str]]:
    """By model, what the gateways report of the replicas that are still ready."""
    causes: dict[str, list[str]] = defaultdict(list)
    for replica in (replica for node in snapshot.nodes if reports and node.reachable for replica in node.replicas):
        if replica.state is State.READY and (how := reports.get(f"{replica.id}/{replica.pid}")):
            causes[aliased.get(replica.model, replica.model)].append(f"{replica.id}: {how}")
    return causes


def _node_conditions(node: Node, waits: Sequence[Wait], snapshot: Snapshot, lost_after: float) -> Iterator[Condition]:
    name, seen = node.name, snapshot.node_named.get(node.name) or SeenNode(node.name)
    for wait in waits:
        if wait.code is Why.UNREACHABLE:
            state = "lost" if snapshot.taken_at >= (seen.silent_since or 0) + lost_after else "unreachable"
            yield Condition(f"node_{state}", "node", name, Level.DEGRADED, f"{name} is {state}: {wait.reason}")
        else:
            level = Level.CHANGING if wait.code in _ON_ITS_WAY else Level.DEGRADED
            yield Condition("node_waiting", "node", name, level, f"{name} is waiting: {wait.reason}")
    damage = [*seen.damaged, *(f"{replica.id} runs with no records" for replica in seen.replicas if replica.orphan)]
    if seen.reachable and damage:
        yield Condition("node_damaged", "node", name, Level.DEGRADED, f"{name} has a damaged record: {damage[0]}")
