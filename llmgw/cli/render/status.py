"""The fleet as it is."""

from collections import defaultdict
from typing import Any

from llmgw.cli.render.output import Line, Span, columns
from llmgw.cli.render.plan import summary, title, waiting_lines
from llmgw.model.cards import card_class
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Model, NodeState
from llmgw.model.plan import Plan
from llmgw.model.snapshot import Card, Replica, SeenNode, Snapshot, State
from llmgw.model.words import cards, count, iso, some, span

_STYLES = {State.READY: "green", State.STARTING: "yellow", State.DRAINING: "yellow", State.FAILED: "red"}
Placed = list[tuple[SeenNode, Replica]]


def _by_model(desired: Desired, snapshot: Snapshot) -> dict[str, Placed]:
    found: dict[str, Placed] = defaultdict(list, {model.name: [] for model in desired.models})
    for node in snapshot.nodes:
        for replica in node.replicas:
            found[replica.model].append((node, replica))
    return dict(sorted(found.items()))


def _ready(placed: Placed) -> int:
    unready = {replica.id for node, replica in placed if replica.state is not State.READY or not node.reachable}
    return len({replica.id for _, replica in placed} - unready)


def status_data(desired: Desired, snapshot: Snapshot, plan: Plan, holder: str | None) -> dict[str, Any]:
    models = []
    for name, placed in _by_model(desired, snapshot).items():
        model = desired.model_named.get(name)
        replicas = [{"node": node.name, **encode(replica)} for node, replica in placed]
        models.append(
            {"name": name, "wanted": model.min_replicas if model else 0, "ready": _ready(placed), "replicas": replicas}
        )
    return {
        "format": 1,
        "cluster": desired.name,
        "taken_at": iso(snapshot.taken_at),
        "commit": plan.commit,
        "applied": snapshot.record.applied and encode(snapshot.record.applied),
        "held_by": holder,
        "in_sync": not plan.steps,
        "models": models,
        "nodes": [encode(node) for node in snapshot.nodes],
        "waiting": [encode(wait) for wait in plan.waiting],
        "warnings": list(plan.warnings),
    }


def status_lines(desired: Desired, snapshot: Snapshot, plan: Plan, holder: str | None) -> list[Line]:
    lines: list[Line] = [[(f"Cluster {desired.name}", "bold"), f", config {title(desired)}" if desired.commit else ""]]
    if applied := snapshot.record.applied:
        what = applied.commit[:7] if applied.commit else "a folder"
        lines.append([f"Last applied: {what}, {span(snapshot.taken_at - applied.at)} ago, by {applied.by}"])
    if holder:
        lines.append([f"Held by {holder}"])
    nodes = [row for node in snapshot.nodes for row in _node_rows(desired, node)]
    models = [
        row
        for name, placed in _by_model(desired, snapshot).items()
        for row in _model_rows(name, desired.model_named.get(name), placed, snapshot.taken_at)
    ]
    for part in columns(nodes), columns(models), waiting_lines(plan):
        lines += [[], *part] if part else []
    return [*lines, [], [(f"Out of sync: {summary(plan)} See `llmgw plan`." if plan.steps else "In sync.", "bold")]]


def _node_rows(desired: Desired, seen: SeenNode) -> list[list[Span]]:
    node = desired.node_named.get(seen.name)
    state: Span = (
        ("removed", "red") if not node else (node.state.value, "green" if node.state is NodeState.READY else "yellow")
    )
    if node and not seen.reachable:
        return [[(seen.name, "bold"), ("unreachable", "red")]]
    rows: list[list[Span]] = [
        [(seen.name, "bold"), state, f"{count(seen.cpus, 'CPU')}, {seen.memory_mib / 1024:.0f} GiB"]
    ]
    for card in seen.gpus:
        use = "excluded" if node and node.excludes(card.index, card.uuid) else _use(seen, card)
        rows.append(["", f"card {card.index}", card_class(card.name, card.memory_mib) if card.name else "", use])
    return rows


def _use(seen: SeenNode, card: Card) -> str:
    tenants = [replica for replica in seen.replicas if replica.live and card.index in replica.gpus]
    parts = [replica.model + (f" ({replica.share_mib} MiB)" if replica.share_mib else "") for replica in tenants]
    if card.foreign_mib:
        parts.append(f"{card.foreign_mib} MiB held by {some(card.foreign_processes) or 'foreign processes'}")
    return card.error or ", ".join(parts) or "free"


def _model_rows(name: str, model: Model | None, placed: Placed, now: float) -> list[list[Span]]:
    ready, wanted = _ready(placed), model.min_replicas if model else 0
    health = f"{ready} of {max(wanted, min(ready, model.max_replicas))} ready" if model else "not in the catalog"
    rows: list[list[Span]] = [[(name, "bold"), (health, "green" if model and ready >= wanted else "red")]]
    for node, replica in placed:
        state = (f"{replica.state} for {span(now - (replica.since or now))}", _STYLES.get(replica.state, ""))
        port = f"127.0.0.1:{replica.port}" if replica.state is State.READY and replica.port else ""
        where = f"{node.name} {cards(replica.gpus)}"
        rows.append(
            [
                f"  {replica.id}",
                state if node.reachable else ("unknown", "red"),
                where,
                replica.profile,
                replica.message or port,
            ]
        )
    return rows
