"""What the code of any step works with."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from llmgw.agent.wire import MOVED
from llmgw.control import launch as launches
from llmgw.control import transfer
from llmgw.control.observe import Observer
from llmgw.control.secrets import reveal_all
from llmgw.model.desired import Desired
from llmgw.model.plan import Start, Step, Train
from llmgw.model.snapshot import Snapshot
from llmgw.transport.link import Refused

Tell = Callable[[Step, str, tuple[int, int] | None], None]  # what a step is doing, with bytes done and in all
Waiting = Iterator[None]


class Setting:
    """What the tasks of one plan share."""

    def __init__(
        self, observer: Observer, desired: Desired, snapshot: Snapshot, steps: Sequence[Step], tell: Tell
    ) -> None:
        self.observer, self.desired, self.snapshot, self.tell = observer, desired, snapshot, tell
        self.steps: Mapping[int, Step] = {step.id: step for step in steps}
        self.members = dict(observer.fleet.members)  # as they are now: a commit may take one out of the fleet
        self.starts: dict[str, list[Start]] = {}
        self._trains: dict[str, list[Train]] = {}
        for step in steps:
            if isinstance(step, Start):
                self.starts.setdefault(step.replica, []).append(step)
            elif isinstance(step, Train):
                self._trains.setdefault(step.run, []).append(step)

    def together(self, step: Step) -> Sequence[Step]:
        """The parts of a replica start whole or not at all, and so do a job's trainers."""
        if isinstance(step, Start):
            return self.starts[step.replica]
        return self._trains[step.run] if isinstance(step, Train) else [step]

    def check(self) -> None:
        """Raises for what can be known to fail before anything has been touched."""
        desired = self.desired
        for step in self.steps.values():
            if isinstance(step, Start) and not step.restored:
                reveal_all(launches.placed(desired, self.snapshot, step).env, desired.root)
            elif isinstance(step, Train):
                job = desired.job_named[step.job]
                reveal_all({**desired.node_named[step.node].env, **job.env}, desired.root)
                for kind, member in job.initializers.items():
                    reveal_all({**member.env, f"the {kind} initializer's secret": member.secret or ""}, desired.root)


class Errand:
    def __init__(self, setting: Setting, step: Step) -> None:
        self.setting, self.members, self.steps = setting, setting.members, setting.together(step)
        self.ordering = False  # an order is on its way, and no snapshot shows it yet
        self.committed = False  # the node has its order, and goes on by itself

    def order(self, node: str, op: str, **args: object) -> Waiting:
        self.ordering = True
        try:
            yield from self.members[node].change(op, **args)
        finally:
            self.ordering = False

    def moved(self, why: str) -> Refused:
        return Refused(why, MOVED)

    def holders(self, item: str) -> list[transfer.End]:
        return [transfer.OnNode(m) for m in self.members.values() if m.reachable and item in m.report["shelf"]]

    def meter(self, step: Step, item: str) -> transfer.Meter:
        return lambda done, total: self.setting.tell(step, f"copying {item}", (done, total))

    def deliver(self, step: Step, item: str, node: str, source: transfer.End | None = None) -> Waiting:
        """From the source, or else from a node that has it."""
        member = self.members[node]
        if item not in member.report["shelf"]:
            sources = [source] if source else self.holders(item)
            yield from transfer.fetch(item, sources, transfer.OnNode(member), self.meter(step, item))
            member.hear((yield from member.ask("report", **member.report_request)))
