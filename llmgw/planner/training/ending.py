"""Which runs and turns have ended or must, and the stopping of their trainers. It comes before the models' steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from llmgw.model.desired import Desired
from llmgw.model.plan import Cancel, Conclude, Forget
from llmgw.model.snapshot import Snapshot
from llmgw.model.training import JobState, Stage
from llmgw.planner.board import Board, Claim
from llmgw.planner.script import Ids, Script
from llmgw.planner.training.runs import Case, Placed, cases


class Runs:
    """Made before the board is indexed, since it books the trainers."""

    def __init__(self, desired: Desired, snapshot: Snapshot, board: Board, evict: Mapping[str, str]) -> None:
        """`evict` has the runs that give way to a model, with the reason."""
        self.cases = cases(desired, snapshot)
        self.concluded: dict[str, int] = {}
        self.stops: dict[str, Ids] = {}  # by node, the steps after which nothing trains there
        self.busy: dict[str, str] = {}  # by node, the job that goes on training there
        self.claims: dict[tuple[str, str], Claim] = {}  # by node and id, of those that no step stops
        self._desired, self._snapshot, self._board, self._evict = desired, snapshot, board, evict
        for case in self.cases.values():
            for node, trainer in case.own + case.strays:
                if trainer.live and (host := board.host_named.get(node.name)):
                    slots = tuple(host.slots[index] for index in trainer.gpus if index in host.slots)
                    claim = Claim(f"the job {trainer.job}", 0, trainer.share_mib, ((host, slots),))
                    board.book(self.claims.setdefault((node.name, trainer.id), claim))

    def end(self, script: Script) -> None:
        for case in self.cases.values():
            state, reason = self._fate(case)
            if state:
                self._conclude(script, case, state, reason)
            after = (self.concluded[case.id],) if state else ()
            for pair in case.strays + (case.own if state or not case.active else []):
                self._stop(script, case, pair, reason or self._why_stray(case, pair), after)
            for node, trainer in case.own + case.strays:
                if (node.name, trainer.id) in self.claims:
                    self.busy[node.name] = trainer.job

    def _fate(self, case: Case) -> tuple[JobState | None, str]:
        """The state that its entry should take now, if another."""
        entry, (state, message) = case.entry, case.standing
        if state.ended and not entry.state.ended:
            return state, message or "it has finished"
        if not case.active:
            return None, ""
        hosts = [self._board.host_named.get(name) for name in entry.nodes]
        finished = {node.name for node, trainer in case.trainers if trainer.state is Stage.DONE}
        for name, host in zip(entry.nodes, hosts, strict=True):
            if not host:
                return JobState.FAILED, f"{name} has left cluster.yaml"
            if host.lost_at is not None and host.lost_at <= self._snapshot.taken_at and name not in finished:
                return JobState.FAILED, f"{name} is lost: {host.seen.error or 'it does not answer'}"
        if not case.job:
            known = any(job.name == entry.job for job in self._desired.jobs)
            return JobState.CANCELLED, "its job was changed" if known else "its job is no longer in the config"
        present = {node.name for node, trainer in case.trainers if trainer.state not in (Stage.STOPPING, Stage.STOPPED)}
        reasons = [
            "it is suspended" if case.job.suspend else None,
            *(host.leaving for host in hosts if host),
            self._evict.get(case.id),
            *(f"its start on {h.name} was cut off" for h in hosts if h and h.seen.reachable and h.name not in present),
        ]
        reason = next(filter(None, reasons), None)
        return (JobState.QUEUED, reason) if reason else (None, "")

    def _conclude(self, script: Script, case: Case, state: JobState, reason: str) -> None:
        entry, job = case.entry, case.job
        outcome = replace(entry, state=state, at=self._snapshot.taken_at, message=reason, progress=case.progress)
        if job and entry.base is None:
            outcome = replace(outcome, model=job.model, base=job.base, rank=job.lora.rank if job.lora else None)
        if state is JobState.QUEUED:
            outcome = replace(outcome, turn=entry.turn + 1)
        node = entry.nodes[0] if entry.nodes else case.holders[0].name
        self.concluded[case.id] = script.add(
            Conclude, node=node, reason=reason, job=entry.job, run=case.id, outcome=outcome
        )

    def _why_stray(self, case: Case, pair: Placed) -> str:
        if pair in case.strays and case.active:
            return "it is left from an earlier start of the job"
        return case.entry.message or f"the job is {case.entry.state}"

    def _stop(self, script: Script, case: Case, pair: Placed, reason: str, after: Ids) -> None:
        node, trainer = pair
        if not node.reachable or (node.name, trainer.id) not in self.claims:
            return
        claim = self.claims.pop((node.name, trainer.id))
        checkpoint = trainer.role == "trainer" and not (
            case.entry.state.ended or case.standing[0].ended or not case.job
        )
        own = {"job": trainer.job, "trainer": trainer.id, "gpus": trainer.gpus, "checkpoint": checkpoint}
        step = script.add(Cancel, after, node=node.name, reason=reason, **own)
        script.frees(step, *claim.spots[0])
        self.stops[node.name] = (*self.stops.get(node.name, ()), step)
        self._board.unbook(claim)

    def needless(self) -> Iterator[Forget]:
        """A job keeps the logs of its latest turn for as long as the config has it. Artifacts stay for good."""
        for case in self.cases.values():
            resumed = case.active or case.entry.state.ended
            for node, trainer in (case.strays if resumed else []) + (case.own if not case.job else []):
                if node.reachable and not trainer.live and (case.job or case.entry.state.ended):
                    yield Forget(node.name, trainer.id)
        for node in self._snapshot.nodes:
            for item in node.shelf if node.reachable else ():
                owner = self.cases.get(item.rpartition(".")[0])
                if owner and item not in self.cases and owner.entry.state.ended:
                    yield Forget(node.name, item)
