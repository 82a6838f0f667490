"""Which models the loss of each single node would take down for good."""

from collections import Counter, defaultdict

from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.board import Host
from llmgw.planner.census import Unit
from llmgw.planner.draft import Draft
from llmgw.planner.packing import Packer
from llmgw.planner.slurm.lending import AS_IT_IS


def casualties(desired: Desired, snapshot: Snapshot) -> dict[str, list[str]]:
    """By node. Each loss is tried on one board and taken back, since a plan for each would take minutes."""
    draft = Draft(desired, snapshot, AS_IT_IS, {})
    for claim in draft.runs.claims.values():  # jobs would give way
        draft.board.unbook(claim)
    units: dict[Host, list[Unit]] = defaultdict(list)
    for unit in draft.residents.values():
        for host in unit.hosts:
            units[host].append(unit)
    running = Counter(unit.claim.model for unit in draft.residents.values())
    found = {host.name: _down(draft, host, units[host], running) for host in draft.board.hosts if host in units}
    return {name: models for name, models in found.items() if models}


def _down(draft: Draft, host: Host, lost: list[Unit], running: Counter[str]) -> list[str]:
    board, mark = draft.board, draft.board.mark()
    claims = {unit.claim for unit in lost}
    kept = {herd: herd.kept for herd in (draft.herds[unit.claim.model] for unit in lost)}
    for herd in kept:
        herd.kept = [unit for unit in herd.kept if unit.claim not in claims]
    with board.lacking(host):
        for unit in lost:
            board.unbook(unit.claim)
            del draft.residents[unit.claim]
        wants = [draft.want(draft.herds[unit.claim.model], "") for unit in lost]
        layout = Packer(board, draft.options, draft.settled, draft.residents).pack(
            wants, lambda unit, _: draft.successor(unit)
        )
        board.undo(mark)
    draft.residents.update((unit.claim, unit) for unit in lost)
    for herd, units in kept.items():
        herd.kept = units
    gone = Counter(claim.model for claim in (*claims, *(unit.claim for unit in layout.displaced)))
    gone.subtract(want.model.name for want in layout.placed)
    return sorted(model for model, number in gone.items() if number >= running[model])
