"""Carries out one step, or the starts of all the parts of one replica.

A task never blocks and has no thread. It is a generator that yields whenever it must wait for a node, so one caller
can drive thousands, and a simulation can drive them in its own time.
"""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from llmgw.agent.wire import MOVED, Json
from llmgw.control import launch as launches
from llmgw.control import slurm
from llmgw.control.observe import Observer
from llmgw.control.secrets import MissingSecret, reveal_all
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Await, Drain, SlurmConfigure, Start, Step, Stop, Undrain
from llmgw.model.snapshot import Snapshot
from llmgw.transport.link import Refused

Tell = Callable[[Step, str, tuple[int, int] | None], None]  # what a step is doing, with bytes done and in all
Waiting = Iterator[None]


class Result(StrEnum):
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"
    ABANDONED = "abandoned"  # begun, and left to the node


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: Result
    seconds: float = 0
    message: str = ""
    last_lines: Sequence[str] = ()


class ReplicaFailed(LlmgwError):
    def __init__(self, node: str, view: Json) -> None:
        super().__init__(f"{view['id']} on {node}: {view['message']}")
        self.last_lines: Sequence[str] = view["tail"] or ()


class Withdrawn(LlmgwError):
    """A later plan stopped what this task was waiting for."""


class Setting:
    """What the tasks of one plan share."""

    def __init__(
        self, observer: Observer, desired: Desired, snapshot: Snapshot, steps: Sequence[Step], tell: Tell
    ) -> None:
        self.observer, self.desired, self.snapshot, self.tell = observer, desired, snapshot, tell
        self.steps: Mapping[int, Step] = {step.id: step for step in steps}
        self.members = dict(observer.fleet.members)  # as they are now: a commit may take one out of the fleet
        self.starts: dict[str, list[Start]] = {}
        for step in steps:
            if isinstance(step, Start):
                self.starts.setdefault(step.replica, []).append(step)

    def check(self) -> None:
        """Raises for what can be known to fail before anything has been touched."""
        for step in self.steps.values():
            if isinstance(step, Start) and not step.restored:
                reveal_all(launches.placed(self.desired, self.snapshot, step).env, self.desired.root)


class Task:
    def __init__(self, setting: Setting, step: Step) -> None:
        self.steps: Sequence[Step] = setting.starts[step.replica] if isinstance(step, Start) else [step]
        self.ordering = False  # an order is on its way, and no snapshot shows it yet
        self.committed = False  # the node has its order, and goes on by itself
        self._setting, self._members = setting, setting.members
        self._began = time.monotonic()
        self._work = self._run(step)

    def advance(self) -> list[Outcome] | None:
        """Does all that can be done now. Returns the outcomes once it has ended."""
        try:
            next(self._work)
        except StopIteration:
            return self.ending(Result.DONE)
        except Withdrawn as error:
            return self.ending(Result.ABANDONED, str(error))
        except LlmgwError as error:
            if isinstance(error, Refused) and error.code == MOVED:
                return self.ending(Result.SKIPPED, str(error))
            return self.ending(Result.FAILED, str(error), getattr(error, "last_lines", ()))
        return None

    def ending(self, result: Result, message: str = "", last_lines: Sequence[str] = ()) -> list[Outcome]:
        return [Outcome(step, result, time.monotonic() - self._began, message, last_lines) for step in self.steps]

    def _run(self, step: Step) -> Waiting:
        if isinstance(step, Start):
            yield from self._start(self._setting.starts[step.replica])
        elif isinstance(step, Stop):
            yield from self._stop(step)
        elif isinstance(step, Await):
            self.committed = True
            yield from self._follow([(step, step.node)], step.replica, until="ready")
        elif isinstance(step, Drain | Undrain):
            yield from self._order(step.node, "drain", on=isinstance(step, Drain))
        elif isinstance(step, SlurmConfigure):
            yield from self._configure(step)
        else:
            yield from self._order(step.node, "slurm", action=step.action, **slurm.terms(step))

    def _configure(self, step: SlurmConfigure) -> Waiting:
        setting, member = self._setting, self._members[step.node]

        def until_idle() -> Waiting:
            while member.require_link() and (doing := (member.report["slurm"] or {}).get("doing")):
                setting.tell(step, doing, None)
                yield

        yield from until_idle()
        own, keepers = self._setup_of(step.node), self._setup_of(step.key_from or step.node)
        if own.get("digest") == step.digest and own.get("key") == keepers.get("key"):
            return  # an earlier apply began it
        copied = step.key_from and step.key_from != step.node
        key = self._members[step.key_from].require_link().call("munge_key") if step.key_from and copied else None
        order = slurm.configuration(setting.desired, setting.snapshot, step, key)
        yield from self._order(step.node, "slurm_configure", order=order)
        self.committed = True
        yield from until_idle()
        if failed := (member.report["slurm"] or {}).get("failed"):
            raise LlmgwError(failed["message"])

    def _setup_of(self, node: str) -> Json:
        return dict((self._members[node].report["slurm"] or {}).get("setup", {}))

    def _order(self, node: str, op: str, **args: object) -> Waiting:
        self.ordering = True
        try:
            yield from self._members[node].change(op, **args)
        finally:
            self.ordering = False

    def _start(self, parts: list[Start]) -> Waiting:
        id = parts[0].replica
        try:
            head: Json = {}
            for part in parts:
                address = yield from self._send(part, head=head)
                head = head or {**(self._members[part.node].replica(id) or {}).get("ports", {}), "address": address}
            self.committed = True
            yield from self._follow([(part, part.node) for part in parts], id, until="ready")
        except LlmgwError:
            # The part that failed stays, as the memory of the failure.
            for part in parts if len(parts) > 1 else ():
                if (self._members[part.node].replica(id) or {}).get("state") in ("starting", "ready"):
                    with suppress(LlmgwError):
                        yield from self._order(part.node, "stop", id=id, grace=0)
            raise

    def _send(self, step: Start, **extra: object) -> Generator[None, None, str | None]:
        """Returns the address by which other parts reach this one."""
        setting, member = self._setting, self._members[step.node]
        if step.restored:
            launch = launches.restored(member.require_link().call("launch", id=step.replica))
        else:
            launch = launches.launch(step, launches.placed(setting.desired, setting.snapshot, step))
        address = setting.snapshot.node_named[step.node].address_of(member.node) if step.parts > 1 else None
        launch |= {"weights": member.weights, "address": address, **extra}
        try:
            secrets = reveal_all(launches.secrets_of(launch), setting.desired.root)
            yield from self._order(step.node, "start", launch=launch, secrets=secrets)
        except (Refused, MissingSecret) as error:
            if getattr(error, "code", "refused") == "refused" and not step.restored:
                setting.observer.note_refusal(step, str(error))
            raise
        return address

    def _stop(self, step: Stop) -> Waiting:
        if step.room_for:
            parts = self._setting.starts.get(step.room_for, [])
            for part in parts:
                yield from self._send(part, prepare_only=True, head={})
            yield from self._follow([(step, part.node) for part in parts], step.room_for, until="gone")
        for earlier in (self._setting.steps[id] for id in step.after):
            if isinstance(earlier, Start | Await) and earlier.model == step.model:
                member = self._members[earlier.node]
                if not member.reachable or (member.replica(earlier.replica) or {}).get("state") != "ready":
                    raise LlmgwError(f"it goes on serving, since {earlier.replica} is no longer known to be ready")
        grace = self._setting.desired.policy.request_grace
        yield from self._order(step.node, "stop", id=step.replica, grace=grace, standby=step.standby)
        self.committed = True
        yield from self._follow([(step, step.node)], step.replica, until="gone")

    def _follow(self, parts: Sequence[tuple[Step, str]], id: str, until: str) -> Waiting:
        while not all([self._reached(step, node, id, until) for step, node in parts]):  # noqa: C419 - each must be told
            yield

    def _reached(self, step: Step, node: str, id: str, until: str) -> bool:
        member = self._members[node]
        member.require_link()
        view = member.replica(id)
        state = view["state"] if view and view["state"] != "stopped" else "gone"
        if view and state == "failed":
            raise ReplicaFailed(node, view)
        if until == "ready" and state in ("gone", "draining"):
            raise Withdrawn(f"it was stopped on {node} before it was ready")
        if view and state != until:
            self._setting.tell(step, view["message"] or state, view["progress"] and tuple(view["progress"]))
        return state == until
