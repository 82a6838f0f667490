"""What each step does on its node. Every action returns once its effect is there, or raises."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from llmgw.agent.wire import Json
from llmgw.control import launch as launches
from llmgw.control.fleet import Fleet
from llmgw.control.secrets import reveal_all
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Await, Drain, Start, Step, Stop, Undrain
from llmgw.model.snapshot import Snapshot

Tell = Callable[[Step, str, tuple[int, int] | None], None]  # what a step is doing, with bytes done and in all


class ReplicaFailed(LlmgwError):
    def __init__(self, node: str, view: Json) -> None:
        super().__init__(f"{view['id']} on {node}: {view['message']}")
        self.last_lines: Sequence[str] = view["tail"] or ()


class Abandoned(LlmgwError):
    """The controller stopped following the step. The node carries on with it."""


class Actions:
    def __init__(self, fleet: Fleet, desired: Desired, snapshot: Snapshot, steps: Sequence[Step], tell: Tell) -> None:
        self.abandoned = threading.Event()
        self._fleet, self._desired, self._snapshot, self._tell = fleet, desired, snapshot, tell
        self._starts: dict[str, list[Start]] = {}
        for step in steps:
            if isinstance(step, Start):
                self._starts.setdefault(step.replica, []).append(step)

    def together(self, step: Step) -> Sequence[Step]:
        """The steps that succeed or fail with this one: the parts of one replica."""
        return self._starts[step.replica] if isinstance(step, Start) else [step]

    def check(self, step: Step) -> None:
        """Raises for what can be known to fail before anything has been touched."""
        if isinstance(step, Start) and not step.restored:
            reveal_all(launches.placed(self._desired, self._snapshot, step).env)

    def run(self, step: Step) -> None:
        if isinstance(step, Start):
            self._start(self._starts[step.replica])
        elif isinstance(step, Stop):
            self._stop(step)
        elif isinstance(step, Await):
            self._follow([(step, step.node)], step.replica, until="ready")
        else:
            assert isinstance(step, Drain | Undrain)
            self._fleet.members[step.node].change("drain", on=isinstance(step, Drain))

    def _start(self, parts: list[Start]) -> None:
        id = parts[0].replica
        try:
            head: Json = {}
            for part in parts:
                self._send(part, head=head)
                if len(parts) > 1 and not head:
                    first = self._fleet.members[part.node]
                    head = {
                        **(first.replica(id) or {}).get("ports", {}),
                        "address": self._fleet.dialer.address(first.node),
                    }
            self._follow([(part, part.node) for part in parts], id, until="ready")
        except Abandoned:
            raise
        except LlmgwError:
            if len(parts) > 1:
                self._stop_survivors(parts)
            raise

    def _send(self, step: Start, **extra: object) -> None:
        member = self._fleet.members[step.node]
        if step.restored:
            launch = launches.restored(member.require_link().call("launch", id=step.replica))
        else:
            launch = launches.launch(step, launches.placed(self._desired, self._snapshot, step))
        launch["weights"] = member.weights
        if step.parts > 1:
            launch["address"] = self._fleet.dialer.address(member.node)
        self._check_abandoned()
        member.change("start", launch={**launch, **extra}, secrets=reveal_all(launches.secrets_of(launch)))

    def _stop_survivors(self, parts: list[Start]) -> None:
        """The part that failed stays, as the memory of the failure."""
        for part in parts:
            member = self._fleet.members[part.node]
            if (member.replica(part.replica) or {}).get("state") in ("starting", "ready"):
                with suppress(LlmgwError):
                    member.change("stop", id=part.replica, grace=0)

    def _stop(self, step: Stop) -> None:
        if step.room_for:
            parts = self._starts[step.room_for]
            for part in parts:
                self._send(part, prepare_only=True, head={})
            self._follow([(step, part.node) for part in parts], step.room_for, until="gone")
        self._check_abandoned()
        grace = self._desired.policy.request_grace
        self._fleet.members[step.node].change("stop", id=step.replica, grace=grace, standby=step.standby)
        self._follow([(step, step.node)], step.replica, until="gone")

    def _follow(self, parts: Sequence[tuple[Step, str]], id: str, until: str) -> None:
        while True:
            self._check_abandoned()
            members = [(step, self._fleet.members[node]) for step, node in parts]
            reports = {member: member.report for _, member in members}
            pending = [
                member for step, member in members if not self._reached(step, member.name, member.replica(id), until)
            ]
            if not pending:
                return
            pending[0].await_news(reports[pending[0]], 1)

    def _reached(self, step: Step, node: str, view: Json | None, until: str) -> bool:
        state = view["state"] if view and view["state"] != "stopped" else "gone"
        if view and state == "failed":
            raise ReplicaFailed(node, view)
        if until == "ready" and state in ("gone", "draining"):
            raise LlmgwError(f"it was stopped on {node} before it was ready")
        if view and state != until:
            self._tell(step, view["message"] or state, view["progress"] and tuple(view["progress"]))
        return state == until

    def _check_abandoned(self) -> None:
        if self.abandoned.is_set():
            raise Abandoned("it was not followed to its end")
