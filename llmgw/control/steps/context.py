"""The table of step handlers, and what a handler works with."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from llmgw.control import launch as launches
from llmgw.control import transfer
from llmgw.control.fleet.observe import Observer
from llmgw.control.secrets import reveal_all
from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.base import Step
from llmgw.model.steps.jobs import Train
from llmgw.model.steps.replicas import Start, Stop
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.report import Report
from llmgw.transport.link import Operation, P, Refused

Progress = Callable[[Step, str, tuple[int, int] | None], None]  # what a step is doing, with done and total bytes
Waiting = Iterator[None]


class PlanContext:
    """What the tasks of one plan share."""

    def __init__(
        self, observer: Observer, desired: Desired, snapshot: Snapshot, steps: Sequence[Step], progress: Progress
    ) -> None:
        self.observer, self.desired, self.snapshot, self.progress = observer, desired, snapshot, progress
        self.steps: Mapping[int, Step] = {step.id: step for step in steps}
        self.sessions = dict(observer.fleet.sessions)  # a copy, since a later commit may remove a node
        self.groups: dict[Hashable, list[Step]] = {}
        for step in steps:
            self.groups.setdefault(step.group, []).append(step)

    @cached_property
    def counted_on(self) -> dict[str, dict[str, list[str]]]:
        """By model and id, the nodes of each replica that was ready in the snapshot, or came up in this plan."""
        found: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for node in self.snapshot.nodes:
            for replica in node.replicas:
                if node.reachable and replica.state is State.READY:
                    model = self.desired.aliased.get(replica.model, replica.model)
                    found[model].setdefault(replica.id, []).append(node.name)
        return found

    @cached_property
    def stopped(self) -> set[str]:
        """The replicas that this plan stops."""
        return {step.replica for step in self.steps.values() if isinstance(step, Stop)}

    def check(self) -> None:
        """Raises for what can be known to fail before anything has been touched."""
        desired = self.desired
        for step in self.steps.values():
            if isinstance(step, Start | Train):
                reveal_all(desired.node_named[step.node].download_env, desired.root)
            if isinstance(step, Start) and not step.restored:
                reveal_all(launches.placed(desired, self.snapshot, step).env, desired.root)
            elif isinstance(step, Train):
                job = desired.job_named[step.job]
                reveal_all({**desired.node_named[step.node].env, **job.env}, desired.root)
                for kind, initializer in job.initializers.items():
                    secret = {f"the {kind} initializer's secret": initializer.secret or ""}
                    reveal_all({**initializer.env, **secret}, desired.root)


class StepContext:
    """One task's access to the fleet, and how far it has got."""

    def __init__(self, plan_context: PlanContext, step: Step) -> None:
        self.plan_context, self.sessions = plan_context, plan_context.sessions
        self.desired, self.snapshot = plan_context.desired, plan_context.snapshot
        self.cluster_state = plan_context.observer.cluster_state
        self.steps = plan_context.groups[step.group]
        self.requesting = False  # a request for a change is on its way, and no snapshot shows it yet
        self.committed = False  # the node has accepted the request, and goes on by itself

    def change(self, node: str, op: Operation[P, Report], /, *_: P.args, **args: P.kwargs) -> Waiting:
        """Asks the node's agent for a change, and waits for its answer."""
        self.requesting = True
        try:
            yield from self.sessions[node].change(op, *_, **args)
        finally:
            self.requesting = False

    def moved(self, why: str) -> Refused:
        """The error to raise if the fleet has changed since the plan was made. The step then counts as skipped."""
        return Refused(why, ErrorKind.MOVED)

    def holders(self, item: str) -> list[transfer.Source]:
        return [
            transfer.OnNode(session)
            for session in self.sessions.values()
            if session.reachable and item in session.report["artifacts"]
        ]

    def meter(self, step: Step, item: str) -> transfer.Meter:
        return lambda done, total: self.plan_context.progress(step, f"copying {item}", (done, total))

    def deliver(self, step: Step, item: str, node: str, source: transfer.Source | None = None) -> Waiting:
        """Copies an artifact to the node, unless it is there: from `source`, or else from a node that has it."""
        session = self.sessions[node]
        if item not in session.report["artifacts"]:
            sources = [source] if source else self.holders(item)
            yield from transfer.fetch(item, sources, transfer.OnNode(session), self.meter(step, item))
            session.receive((yield from session.wait_for(session.ask_for_report(session.require_link()))))


S = TypeVar("S", bound=Step)
Handler = Callable[[StepContext, S], Waiting | None]
HANDLERS: dict[type[Step], Handler[Any]] = {}


def handles(kind: type[S]) -> Callable[[Handler[S]], Handler[S]]:
    """Registers the function that carries out steps of this kind.

    A handler never blocks. If it has to wait for a node, it is a generator that yields meanwhile. It raises
    `LlmgwError` to fail. For a group of steps it is called once, and finds the whole group in `context.steps`.
    """

    def register(handler: Handler[S]) -> Handler[S]:
        HANDLERS[kind] = handler
        return handler

    return register
