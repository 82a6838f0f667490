"""The last look at a model before one of its replicas is stopped.

A stop may wait an hour for a download or a replacement. By then a replica that the plan counted on may be down.
"""

from llmgw.control.steps.context import PlanContext
from llmgw.model.errors import LlmgwError
from llmgw.model.steps.replicas import Await, Start, Stop


def require_enough_ready(context: PlanContext, stop: Stop) -> None:
    desired = context.desired
    model = desired.model_named.get(desired.aliased.get(stop.model, stop.model))
    if not model:
        return
    counted_on = context.counted_on[model.name]
    down = {id for id, nodes in counted_on.items() if not all(_is_ready(context, node, id) for node in nodes)}
    earlier = (context.steps[id] for id in stop.after)
    needed = down & {step.replica for step in earlier if isinstance(step, Start | Await)}
    if not needed and (down := down - context.stopped):
        ready = _ready(context, model.names)
        needed = down if stop.replica in ready and len(ready) <= model.min_replicas else set()
    if needed:
        raise LlmgwError(f"it goes on serving, since {min(needed)} is no longer known to be ready")


def _is_ready(context: PlanContext, node: str, id: str) -> bool:
    session = context.sessions.get(node)
    return bool(session and session.reachable and session.replica_state(id) == "ready")


def _ready(context: PlanContext, names: tuple[str, ...]) -> set[str]:
    """The replicas under any of these names of which every part is ready."""
    ready: dict[str, bool] = {}
    for session in context.sessions.values():
        for view in session.report["replicas"]:
            if view["model"] in names:
                ready[view["id"]] = ready.get(view["id"], True) and session.reachable and view["state"] == "ready"
    return {id for id, is_ready in ready.items() if is_ready}
