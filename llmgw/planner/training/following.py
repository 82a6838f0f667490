"""What becomes of a run once it has started: its gang forms, its artifact is kept, and its adapter is served."""

from llmgw.engines import ENGINES
from llmgw.model.plan import Collect, Initialize, Load, Promote, Release, Wait, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.training import Job, JobState, Stage, trainer_id
from llmgw.model.words import clock
from llmgw.planner.draft import Draft
from llmgw.planner.training.adapters import Serving, served_run
from llmgw.planner.training.runs import Case, passes

COPIES = 2


def follow_runs(draft: Draft, snapshot: Snapshot) -> None:
    for case in draft.runs.cases.values():
        state, message = case.standing
        if case.id in draft.runs.concluded and not state.ended:
            continue
        if state is JobState.DONE:
            _keep(draft, snapshot, case)
        if not (job := case.job):
            continue
        if state is JobState.DONE and job.serve and not passes(case):
            loss = case.progress and case.progress.held_out_loss
            found = f"its held-out loss is {loss:.3f}" if loss is not None else "it reported no held-out loss"
            _wait(draft, job, Why.GATED, f"it is not served: {found}, and gate.max_loss is {job.max_loss:g}")
        elif state in (JobState.FAILED, JobState.CANCELLED):
            _wait(draft, job, Why(state), f"{message}; `llmgw train retry {job.name}` runs it again")
        elif case.active and not state.ended:
            _form(draft, snapshot, case, job)
        served = job.serve and served_run(job, draft.runs.cases, snapshot)
        if served and snapshot.record.served.get(job.name) != served.id:
            reason = f"it answers as {job.model}:{job.name}"
            node = served.entry.nodes[0] if served.entry.nodes else draft.board.hosts[0].name
            draft.script.add(Promote, node=node, reason=reason, job=job.name, run=served.id)
        if served and not any(node.reachable for node in served.holders):
            draft.script.warnings.append(f"no reachable node has the adapter {job.name}, so new replicas go without it")


def _form(draft: Draft, snapshot: Snapshot, case: Case, job: Job) -> None:
    entry, script = case.entry, draft.script
    hosts = [draft.board.host_named[name] for name in entry.nodes]
    if silent := next((host for host in hosts if host.lost_at is not None), None):
        assert silent.lost_at is not None
        reason = f"{silent.name} does not answer; the job fails at {clock(silent.lost_at)}"
        return _wait(draft, job, Why.UNREACHABLE, reason, silent.lost_at if silent.lost_at > draft.now else None)
    stages = [trainer.state for _, trainer in case.trainers]
    if not job.forms or not {Stage.STARTING, Stage.WAITING}.intersection(stages):
        progress = case.progress
        at = f"step {progress.step} of {progress.steps}" if progress and progress.steps else case.standing[0]
        at += f", loss {progress.loss:.3f}" if progress and progress.loss is not None else ""
        return _wait(draft, job, Why.TRAINING, case.standing[1] or f"{at}, on {', '.join(entry.nodes[:4])}")
    started = {trainer.role for _, trainer in case.own}
    unfetched = [kind for kind in job.initializers if f"{case.id}.{kind}" not in snapshot.shelved]
    own = {"job": job.name, "run": case.id, "node": entry.nodes[0]}
    for kind in unfetched:
        if kind not in started:
            id, reason = trainer_id(case.id, entry.turn, kind), f"fetches the job's {kind}"
            script.add(Initialize, reason=reason, trainer=id, role=kind, **own)
    if unfetched or Stage.STARTING in stages:
        return _wait(draft, job, Why.FORMING, case.standing[1] or "its initializers run")
    script.add(Release, reason="every member is ready", trainer=trainer_id(case.id, entry.turn), **own)
    return None


def _keep(draft: Draft, snapshot: Snapshot, case: Case) -> None:
    """A holder that is silent still counts, until it is lost."""
    hosts, now = draft.board.host_named, draft.now
    holders = [hosts[node.name] for node in case.holders if node.name in hosts]
    kept = [host for host in holders if host.lost_at is None or host.lost_at > now]
    source = next((host for host in kept if host.seen.reachable), None)
    others = (
        [host for host in draft.board.hosts if host.seen.reachable and host not in holders]
        if len(kept) < COPIES
        else []
    )
    if source and (others or case.id not in snapshot.record.collected):
        target = min(others, key=lambda host: (len(host.seen.shelf), host.order), default=source)
        reason = "keeps what it made " + (f"on {target.name} too, and " if others else "") + "in the store"
        after = [draft.runs.concluded[case.id]] if case.id in draft.runs.concluded else []
        draft.script.add(Collect, after, node=target.name, reason=reason, job=case.entry.job, run=case.id)


def load_adapters(draft: Draft) -> None:
    """Into replicas that take them as they run. The others are rolled."""
    for herd in draft.census.herds:
        serving = herd.serving or Serving()
        for unit in herd.kept if herd.serving or any(unit.first.adapters for unit in herd.kept) else ():
            assert unit.profile
            if not (unit.ready and unit.claim in draft.residents and ENGINES[unit.profile.engine].hot_loads):
                continue
            wanted, refused = serving.wanted_on(unit.first), unit.first.refused
            again = refused.at + draft.desired.policy.max_backoff if refused else 0
            if refused and draft.now < again and refused.digest in (adapter.id for adapter in wanted.values()):
                draft.script.waiting.append(
                    Wait("model", herd.name, Why.BACKOFF, f"{unit.id}: {refused.message}", again)
                )
            elif serving.differs(unit.first):
                reason = f"it is to serve {', '.join(sorted(wanted))}" if wanted else "it is to serve no adapter"
                own = {"model": herd.name, "replica": unit.id, "adapters": wanted, "reason": reason}
                others = [  # one that has found the rank too high has done its part; the first finds that next
                    draft.script.add(Load, node=host.name, **own)
                    for host, part in unit.parts[1:]
                    if serving.differs(part) and not serving.needs_restart(unit.profile.engine, part)
                ]
                draft.script.add(Load, others, node=unit.hosts[0].name, **own)


def _wait(draft: Draft, job: Job, code: Why, reason: str, until: float | None = None) -> None:
    draft.script.waiting.append(Wait("job", job.name, code, reason, until))
