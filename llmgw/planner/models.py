"""The order in which a plan deals with models."""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from math import inf

from llmgw.model.plan import Wait, Why
from llmgw.model.words import clock, count, some
from llmgw.planner.census import Herd
from llmgw.planner.draft import Draft
from llmgw.planner.explain import Explainer
from llmgw.planner.ondemand import TURN
from llmgw.planner.rollout import Rollouts, to_roll
from llmgw.planner.search import Want


def plan_models(draft: Draft) -> None:
    """Each stage counts only on room that earlier stages free, so their steps cannot wait for each other."""
    herds = draft.census.herds
    for herd in herds:
        for unit in herd.doomed:
            draft.stop(unit, unit.why)
            draft.board.unbook(unit.claim)
    served = sorted((herd for herd in herds if herd.model), key=lambda herd: -_priority(herd))
    wants = [want for herd in served for want in _wants(draft, herd, _bring_back(draft, herd))]
    lowest = min((want.model.priority for want in wants if not want.held), default=inf)
    wants = [want for want in wants if not want.held or want.model.priority > lowest]
    # A rollout comes after what is missing of its own priority, and before anything lower can take its spare card.
    rollouts = Rollouts(draft)
    for priority, rolling in groupby((herd for herd in served if to_roll(draft, herd)), key=_priority):
        draft.fill([want for want in wants if want.model.priority >= priority], down_to=priority)
        wants = [want for want in wants if want.model.priority < priority]
        for herd in list(rolling):
            if to_roll(draft, herd):
                rollouts.roll(herd)
    blocked = [want for want in draft.unplaced if _rolls(draft, want)]
    wants += [want for want in draft.unplaced if not _rolls(draft, want)]
    draft.unplaced = blocked
    draft.fill(wants, down_to=-inf)
    for herd in served:
        # Parts that wait for each other need a controller's order, and the one that started them may be gone.
        gated = (unit for unit in herd.starting if any(part.gated for _, part in unit.parts))
        draft.script.await_([unit for unit in gated if unit.claim in draft.residents])
    _say_what_waits(draft, served)


def _priority(herd: Herd) -> int:
    assert herd.model
    return herd.model.priority


def _rolls(draft: Draft, want: Want) -> bool:
    return bool(want.replaces and not want.replaces.leaving and want.replaces.claim in draft.residents)


def _bring_back(draft: Draft, herd: Herd) -> int:
    """Restarts what was stopped to make room for a version that then did not come up. Returns how many."""
    restored = 0
    for unit in herd.standby if herd.failures.unproven else ():
        fits = all(slot.usable and slot.fits(unit.claim.share) for slot in unit.claim.slots)
        complete = len(unit.claim.slots) == sum(len(part.gpus) for _, part in unit.parts)
        if restored < herd.missing and fits and complete and all(h.closed in (None, "cordoned") for h in unit.hosts):
            draft.board.book(unit.claim)
            draft.script.restore(unit, f"brings back the old version: {_last_failure(herd)}")
            restored += 1
    return restored


def _wants(draft: Draft, herd: Herd, restored: int) -> list[Want]:
    missing = herd.missing - restored
    if missing <= 0 and not herd.old:
        return []
    reasons = [f"replaces {unit.id}: {some([h.name for h in unit.hosts if h.lost_at])} is lost" for unit in herd.lost]
    reasons += [f"replaces {unit.id}: {unit.why}" for unit in herd.doomed if unit not in herd.lost]
    present = herd.wanted - missing
    usual = f"{count(herd.wanted, 'replica')} wanted, {present or 'none'} running"
    if herd.model and herd.wish and herd.wanted > herd.model.min_replicas:
        usual = f"requests ask for {count(herd.wanted, 'replica')}, {present or 'none'} running"
    if herd.failures.last:
        usual = f"tries again: {_last_failure(herd)}"
    elif herd.standby:
        usual = f"replaces {herd.standby[0].id}, which was stopped to make room"
    first = draft.want(herd, usual)
    wants = [Want(herd, first.model, first.options, reason) for reason in (reasons + [usual] * missing)[:missing]]
    wants += [replace(first, reason=f"replaces {u.id}: {u.why}", replaces=u) for u in herd.unreplaced if u.leaving]
    allowed = []
    for want in wants:
        if draft.may_try(herd):
            draft.tries[herd] += 1
            allowed.append(want)
        elif not herd.failures.parked and not want.replaces:
            allowed.append(replace(want, held=True))
    return allowed


def _last_failure(herd: Herd) -> str:
    assert herd.failures.last
    host, replica = herd.failures.last
    return f"{replica.id} failed on {host.name} ({replica.message or 'no message'})"


def _turn(draft: Draft, herd: Herd) -> Wait | None:
    """For a model that requests wait for, while a busy one on demand has a card that it could use."""
    assert herd.model
    if not herd.wish or herd.kept or herd.old or herd.wish.starved_since == inf:
        return None
    kinds = {kind for _, shape in draft.options.of(herd.model) for kind in shape.kinds}
    rivals = [
        unit
        for other in draft.census.herds
        for unit in other.spare
        if _priority(other) <= herd.model.priority and any(slot.kind in kinds for slot in unit.claim.slots)
    ]
    times = ((unit.first.ready_at or draft.now) + TURN for unit in rivals)
    until = max(min(times, default=0), herd.wish.starved_since + TURN)
    if not rivals or until <= draft.now:
        return None
    names = some(sorted({unit.claim.model for unit in rivals}))
    return Wait("model", herd.name, Why.TURN, f"it gets a card once {names} is idle, or has had its turn", until)


def _say_what_waits(draft: Draft, herds: list[Herd]) -> None:
    unplaced = Counter(want.herd for want in draft.unplaced)
    explainer = Explainer(draft.board) if unplaced else None
    waiting = draft.script.waiting
    for herd in herds:
        assert herd.model
        failures = herd.failures
        if explainer and herd in unplaced:
            share = f"no room for {unplaced[herd]} of its {herd.wanted} replicas: each " if herd.wanted > 1 else ""
            reason = explainer.why(herd.model)
            reason = f"{share}{reason}" if len(herd.model.profiles) == 1 else f"{share.removesuffix('each ')}{reason}"
            if any(unit.claim in draft.residents for unit in herd.unreplaced):
                reason += "; what runs now goes on serving"
            waiting.append(_turn(draft, herd) or Wait("model", herd.name, Why.NO_FIT, reason))
        if draft.now < failures.not_before and (herd.missing or herd.unreplaced or (failures.parked and herd.wish)):
            reason = f"{_last_failure(herd)}; {count(failures.in_a_row, 'failure')} in a row"
            if failures.parked:
                reason += f". Tried again at {clock(failures.not_before)}, on a change, or by `llmgw retry {herd.name}`"
            code = Why.PARKED if failures.parked else Why.BACKOFF
            waiting.append(Wait("model", herd.name, code, reason, failures.not_before))
        if starting := [unit for unit in herd.starting if unit.claim in draft.residents]:
            doing = [
                f"{u.id} is starting on {u.hosts[0].name}{u.first.message and f' ({u.first.message})'}"
                for u in starting
            ]
            waiting.append(Wait("model", herd.name, Why.STARTING, some(doing, 2)))
