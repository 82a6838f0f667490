"""What each step about a replica does."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress

from llmgw.control import launch as launches
from llmgw.control import prefetch
from llmgw.control.readiness import engine_checks, readiness
from llmgw.control.secrets import MissingSecret, reveal_all
from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.control.steps.floor import require_enough_ready
from llmgw.engines import engine_named
from llmgw.model.errors import LlmgwError
from llmgw.model.secret import Env
from llmgw.model.source import hub_source
from llmgw.model.steps.base import Step
from llmgw.model.steps.replicas import Await, Load, Start, Stop
from llmgw.protocol.agent import Agent
from llmgw.protocol.doctor import TrialUpdate
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.launch import Head, ReplicaLaunch
from llmgw.protocol.report import ReplicaView
from llmgw.transport.link import Refused


class ReplicaFailed(LlmgwError):
    def __init__(self, node: str, view: ReplicaView) -> None:
        super().__init__(f"{view['id']} on {node}: {view['message']}")
        self.replica, self.node, self.cause = view["id"], node, view["message"]
        self.last_lines: Sequence[str] = view["tail"]


class Withdrawn(LlmgwError):
    """A later plan stopped what this task was waiting for."""


@handles(Start)
def start(context: StepContext, step: Start) -> Waiting:
    id, parts = step.replica, _starts_of(context.steps, step.replica)
    try:
        for part in parts:
            yield from _bring_adapters(context, part)
        head: Head = {}
        for part in parts:
            address = yield from _send(context, part, head=head)
            if not head and (view := context.sessions[part.node].replica(id)):
                head = {**view["ports"], "address": address}
        context.committed = True
        yield from _until_ready(context, [(part, part.node) for part in parts], id, [part.node for part in parts])
    except LlmgwError:
        # Stop the other parts. The part that failed stays, so that the next plan sees the failure.
        if len(parts) > 1:
            for part in parts:
                if context.sessions[part.node].replica_state(id) in ("starting", "ready"):
                    with suppress(LlmgwError):
                        yield from context.change(part.node, Agent.stop, id=id, grace=0, standby=False)
        raise
    view = context.sessions[parts[0].node].replica(id)
    if view and view["refused"]:
        raise LlmgwError(f"it serves, but without {view['refused']['message']}")


def _starts_of(steps: Iterable[Step], replica: str) -> list[Start]:
    return [step for step in steps if isinstance(step, Start) and step.replica == replica]


@handles(Await)
def await_(context: StepContext, step: Await) -> Waiting:
    context.committed = True
    nodes = [node.name for node in context.snapshot.nodes if any(r.id == step.replica for r in node.replicas)]
    yield from _until_ready(context, [(step, step.node)], step.replica, nodes)


def _until_ready(
    context: StepContext, parts: Sequence[tuple[Start | Await, str]], id: str, nodes: Sequence[str]
) -> Waiting:
    """Lets the replica's parts on all its `nodes` begin, once none of them is still downloading."""
    for _ in follow(context, parts, id, until="ready"):
        views = {node: context.sessions[node].replica(id) for node in nodes if node in context.sessions}
        if all(view and (view["gated"] or view["pid"]) for view in views.values()):
            for node in [node for node, view in views.items() if view and view["gated"]]:
                yield from context.change(node, Agent.release, id=id)
        yield
    context.plan_context.counted_on[parts[0][0].model][id] = list(nodes)


def _send(
    context: StepContext, step: Start, head: Head, prepare_only: bool = False
) -> Generator[None, None, str | None]:
    """Sends the launch to its node. Returns the address at which the other parts reach this part."""
    plan_context, session = context.plan_context, context.sessions[step.node]
    if step.restored:
        launch = launches.restored((yield from session.ask(Agent.launch, id=step.replica)), session.node)
    else:
        part = launches.placed(plan_context.desired, plan_context.snapshot, step)
        asked = readiness(context.desired.model_named[step.model], part.profile, part.env, step.baseline)
        launch = launches.launch(step, part, None if step.rank else asked)
    address = plan_context.snapshot.node_named[step.node].address_of(session.node) if step.parts > 1 else None
    launch |= {"address": address, "head": head, "prepare_only": prepare_only}
    try:
        secrets = reveal_all(launches.secrets_of(launch), plan_context.desired.root)
        yield from context.change(step.node, Agent.start, launch=launch, secrets=secrets)
    except (Refused, MissingSecret) as error:
        if (isinstance(error, MissingSecret) or error.kind is ErrorKind.REFUSED) and not step.restored:
            plan_context.observer.note_refusal(step, str(error))
        raise
    return address


@handles(Stop)
def stop(context: StepContext, step: Stop) -> Waiting:
    if step.room_for:
        parts = _starts_of(context.plan_context.steps.values(), step.room_for)
        for part in parts:
            yield from _bring_adapters(context, part)
            yield from _send(context, part, prepare_only=True, head={})
        yield from follow(context, [(step, part.node) for part in parts], step.room_for, until="gone")
    yield from context.sessions[step.node].until_free()  # meanwhile, a later plan can still withdraw the stop
    require_enough_ready(context.plan_context, step)
    grace = context.desired.policy.request_grace
    yield from context.change(step.node, Agent.stop, id=step.replica, grace=grace, standby=step.standby)
    context.committed = True
    yield from follow(context, [(step, step.node)], step.replica, until="gone")


def follow(context: StepContext, parts: Sequence[tuple[Step, str]], id: str, until: str) -> Waiting:
    while not all([_reached(context, step, node, id, until) for step, node in parts]):  # noqa: C419 - all show progress
        yield


def _reached(context: StepContext, step: Step, node: str, id: str, until: str) -> bool:
    session = context.sessions[node]
    session.require_link()
    view = session.replica(id)
    state = view["state"] if view and view["state"] != "stopped" else "gone"
    if view and state == "failed":
        raise ReplicaFailed(node, view)
    if until == "ready" and state in ("gone", "draining"):
        raise Withdrawn(f"it was stopped on {node} before it was ready")
    if view and state != until:
        context.plan_context.progress(step, view["message"] or state, _bytes_done(view))
    return state == until


def _bring_adapters(context: StepContext, step: Start | Load) -> Waiting:
    for adapter in step.adapters.values():
        if not adapter.source:
            yield from context.deliver(step, adapter.id, step.node)


@handles(Load)
def load(context: StepContext, step: Load) -> Waiting:
    session = context.sessions[step.node]
    yield from _bring_adapters(context, step)
    stored, model = (yield from session.ask(Agent.launch, id=step.replica)), context.desired.model_named[step.model]
    calls = engine_named(stored["engine"]).adapter_calls(step.model, step.adapters)
    profile = model.profile(stored["replica"]["profile"]) or model.profiles[0]
    checks = engine_checks(model, profile)
    failure = yield from _prefetch_adapters(context, step, stored, profile.env_on(session.node))
    yield from context.change(step.node, Agent.load, id=step.replica, adapters=calls, checks=checks)
    context.committed = True
    while session.require_link() and (view := session.replica(step.replica)) and view["loading"]:
        context.plan_context.progress(step, view["message"] or "loading", _bytes_done(view))
        yield
    view = session.replica(step.replica)
    if not view or view["state"] != "ready":
        raise context.moved("it is no longer ready")
    if view["refused"]:
        raise failure or LlmgwError(view["refused"]["message"])


def _prefetch_adapters(
    context: StepContext, step: Load, stored: ReplicaLaunch, env: Env
) -> Generator[None, None, LlmgwError | None]:
    """Returns why that has failed. The replica then tries for itself, so that the next plan sees the refusal."""
    session = context.sessions[step.node]
    sources = {adapter.source for adapter in step.adapters.values() if adapter.source and hub_source(adapter.source)}
    if not (lacking := sorted(sources.difference(session.report["weights"]))):
        return None
    try:
        launch = prefetch.of_sources(lacking, stored, session.node, env)
        for update in prefetch.begin(session, launch, context.desired.root).poll():
            if update:
                prefetch.check(update)
            if update and "doing" in update:
                context.plan_context.progress(step, update["doing"], _bytes_done(update))
            elif not update:
                yield
    except LlmgwError as error:
        return error
    return None


def _bytes_done(view: ReplicaView | TrialUpdate) -> tuple[int, int] | None:
    return (progress[0], progress[1]) if (progress := view.get("progress")) else None
