"""What each step about a replica does."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from llmgw.agent.wire import Json
from llmgw.control import launch as launches
from llmgw.control.errand import Errand, Waiting
from llmgw.control.secrets import MissingSecret, reveal_all
from llmgw.engines import ENGINES
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Await, Load, Start, Step, Stop
from llmgw.transport.link import Refused


class ReplicaFailed(LlmgwError):
    def __init__(self, node: str, view: Json) -> None:
        super().__init__(f"{view['id']} on {node}: {view['message']}")
        self.last_lines: Sequence[str] = view["tail"] or ()


class Withdrawn(LlmgwError):
    """A later plan stopped what this task was waiting for."""


def start(errand: Errand, parts: list[Start]) -> Waiting:
    id = parts[0].replica
    try:
        for part in parts:
            yield from _bring_adapters(errand, part)
        head: Json = {}
        for part in parts:
            address = yield from _send(errand, part, head=head)
            head = head or {**(errand.members[part.node].replica(id) or {}).get("ports", {}), "address": address}
        errand.committed = True
        yield from _until_ready(errand, [(part, part.node) for part in parts], id, [part.node for part in parts])
    except LlmgwError:
        # The part that failed stays, as the memory of the failure.
        for part in parts if len(parts) > 1 else ():
            if (errand.members[part.node].replica(id) or {}).get("state") in ("starting", "ready"):
                with suppress(LlmgwError):
                    yield from errand.order(part.node, "stop", id=id, grace=0)
        raise


def await_(errand: Errand, step: Await) -> Waiting:
    errand.committed = True
    nodes = [node.name for node in errand.setting.snapshot.nodes if any(r.id == step.replica for r in node.replicas)]
    yield from _until_ready(errand, [(step, step.node)], step.replica, nodes)


def _until_ready(errand: Errand, parts: Sequence[tuple[Step, str]], id: str, nodes: Sequence[str]) -> Waiting:
    """Lets the replica's parts on all its `nodes` begin, once none of them is still downloading."""
    for _ in follow(errand, parts, id, until="ready"):
        views = {node: errand.members[node].replica(id) or {} for node in nodes if node in errand.members}
        if all(view.get("gated") or view.get("pid") for view in views.values()):
            for node in [node for node, view in views.items() if view.get("gated")]:
                yield from errand.order(node, "release", id=id)
        yield


def _send(errand: Errand, step: Start, **extra: object) -> Generator[None, None, str | None]:
    """Returns the address by which other parts reach this one."""
    setting, member = errand.setting, errand.members[step.node]
    if step.restored:
        launch = launches.restored(member.require_link().call("launch", id=step.replica))
    else:
        launch = launches.launch(step, launches.placed(setting.desired, setting.snapshot, step))
    address = setting.snapshot.node_named[step.node].address_of(member.node) if step.parts > 1 else None
    launch |= {"weights": member.weights, "address": address, **extra}
    try:
        secrets = reveal_all(launches.secrets_of(launch), setting.desired.root)
        yield from errand.order(step.node, "start", launch=launch, secrets=secrets)
    except (Refused, MissingSecret) as error:
        if getattr(error, "code", "refused") == "refused" and not step.restored:
            setting.observer.note_refusal(step, str(error))
        raise
    return address


def stop(errand: Errand, step: Stop) -> Waiting:
    if step.room_for:
        parts = errand.setting.starts.get(step.room_for, [])
        for part in parts:
            yield from _bring_adapters(errand, part)
            yield from _send(errand, part, prepare_only=True, head={})
        yield from follow(errand, [(step, part.node) for part in parts], step.room_for, until="gone")
    for earlier in (errand.setting.steps[id] for id in step.after):
        if isinstance(earlier, Start | Await) and earlier.model == step.model:
            member = errand.members[earlier.node]
            if not member.reachable or (member.replica(earlier.replica) or {}).get("state") != "ready":
                raise LlmgwError(f"it goes on serving, since {earlier.replica} is no longer known to be ready")
    grace = errand.setting.desired.policy.request_grace
    yield from errand.order(step.node, "stop", id=step.replica, grace=grace, standby=step.standby)
    errand.committed = True
    yield from follow(errand, [(step, step.node)], step.replica, until="gone")


def follow(errand: Errand, parts: Sequence[tuple[Step, str]], id: str, until: str) -> Waiting:
    while not all([_reached(errand, step, node, id, until) for step, node in parts]):  # noqa: C419 - each must be told
        yield


def _reached(errand: Errand, step: Step, node: str, id: str, until: str) -> bool:
    member = errand.members[node]
    member.require_link()
    view = member.replica(id)
    state = view["state"] if view and view["state"] != "stopped" else "gone"
    if view and state == "failed":
        raise ReplicaFailed(node, view)
    if until == "ready" and state in ("gone", "draining"):
        raise Withdrawn(f"it was stopped on {node} before it was ready")
    if view and state != until:
        errand.setting.tell(step, view["message"] or state, view["progress"] and tuple(view["progress"]))
    return state == until


def _bring_adapters(errand: Errand, step: Start | Load) -> Waiting:
    for adapter in step.adapters.values():
        if not adapter.source:
            yield from errand.deliver(step, adapter.id, step.node)


def load(errand: Errand, step: Load) -> Waiting:
    member = errand.members[step.node]
    yield from _bring_adapters(errand, step)
    engine = ENGINES[(yield from member.ask("launch", id=step.replica))["engine"]]
    yield from errand.order(step.node, "load", id=step.replica, adapters=engine.loading(step.model, step.adapters))
    errand.committed = True
    while member.require_link() and (view := member.replica(step.replica) or {}).get("loading"):
        errand.setting.tell(step, view["message"] or "loading", view["progress"] and tuple(view["progress"]))
        yield
    if view.get("state") != "ready":
        raise errand.moved("it is no longer ready")
    if view.get("refused"):
        raise LlmgwError(view["refused"]["message"])
