"""Which side each of Slurm's nodes should be on, and which side it is on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmgw.model.desired import NodeState
from llmgw.model.slurm import Phase, SeenSlurm, Slurm
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import clock
from llmgw.planner.lending.windows import Span, spans
from llmgw.planner.state.hosts import Closed, Host
from llmgw.protocol.slurm import SlurmNodeState

JOINING_TAKES = 60  # seconds from a configuration until every slurmd has registered
NOT_REPORTED = SeenSlurm()


class PoolChange(NamedTuple):
    """What lending by demand changes: by node, with the reason."""

    offer: Mapping[str, str] = {}
    withdraw: Mapping[str, str] = {}
    as_if_back: frozenset[str] = frozenset()  # for a trial: these nodes take replicas, whatever Slurm runs there


NO_CHANGE = PoolChange()


@dataclass(eq=False)
class LendState:
    host: Host
    seen: SeenSlurm
    in_slurm: SlurmNodeState
    window: Span | None  # the one that is open now, or else the next
    lend: bool = False  # whether Slurm should have the node
    why: str = ""
    by_demand: bool = False
    offered_now: bool = False  # this plan offers it
    phase: Phase = Phase.UNKNOWN


class Lending(NamedTuple):
    slurm: Slurm
    now: float
    nodes: list[LendState]  # those in `slurm.nodes`, and those that Slurm still knows
    joined_at: float  # when every slurmd should have registered

    def lacks_containers(self, node: LendState) -> bool:
        return bool(self.slurm.containers and not node.seen.containers)

    def stays_until(self, node: LendState) -> float:
        """The earliest time at which lending by demand moves the node to the other side."""
        since = node.seen.offered_at if node.by_demand else node.seen.reclaimed_at
        return 0 if since is None else since + self.slurm.min_stay


def read_lending(slurm: Slurm, hosts: Sequence[Host], snapshot: Snapshot, change: PoolChange) -> Lending:
    """Also sets `closed`, `leaving` and `undecided` on the hosts that Slurm has, or is to have."""
    windows = spans(slurm.windows, snapshot.taken_at)
    nodes = []
    for host in hosts:
        seen = host.seen.slurm or NOT_REPORTED
        if host.name in slurm.nodes or _known_to_slurm(seen):
            in_slurm = SlurmNodeState(seen.state, seen.reason, seen.jobs)
            nodes.append(LendState(host, seen, in_slurm, windows.get(host.name)))
    head = snapshot.node_named.get(slurm.controller or "")
    head_seen = (head.slurm if head else None) or NOT_REPORTED
    setups = [node.seen.setup for node in nodes] + [head_seen.setup]
    configured_at = max((setup.at for setup in setups if setup and setup.at), default=0)
    lending = Lending(slurm, snapshot.taken_at, nodes, configured_at + JOINING_TAKES)
    head_down = slurm.managed and bool(not head or not head.reachable or head_seen.failed)
    lent, pool = set(slurm.lent), set(slurm.pool)
    for node in nodes:
        _choose_side(node, lending, node.host.name in lent, node.host.name in pool, change)
        if node.host.seen.reachable:
            _find_phase(node, lending, head_down, as_if_back=node.host.name in change.as_if_back)
    return lending


def _known_to_slurm(seen: SeenSlurm) -> bool:
    """A machine that only runs slurmctld reports no job and no state."""
    return bool(seen.state or seen.jobs or (seen.jobs is None and seen != NOT_REPORTED))


def _choose_side(node: LendState, lending: Lending, lent: bool, in_pool: bool, change: PoolChange) -> None:
    name, window = node.host.name, node.window
    node.offered_now = name in change.offer
    if name not in lending.slurm.nodes:
        node.why = "it is no longer in Slurm"
    elif node.host.state is NodeState.DRAINED:
        node.why = "it is drained"
    elif lent:
        node.lend, node.why = True, "it is in slurm.lent"
    elif window and window.opens <= lending.now:
        node.lend, node.why = True, "its window is open"
    elif name in change.withdraw:
        node.why = change.withdraw[name]
    elif node.offered_now or (in_pool and node.seen.offered_at is not None):
        node.lend = node.by_demand = True
        node.why = change.offer.get(name, "Slurm had jobs pending for lack of nodes")
    else:
        node.why = f"its window opens at {clock(window.opens)}" if window else "it is not in slurm.lent"


def _find_phase(node: LendState, lending: Lending, head_down: bool, as_if_back: bool) -> None:
    host, seen, in_slurm = node.host, node.seen, node.in_slurm
    closed = None
    if not in_slurm.known:
        host.undecided, closed = True, Closed.SLURM_UNKNOWN
    elif node.lend and not (seen.state or in_slurm.busy) and (seen.error or seen.failed or head_down):
        node.phase = Phase.LLMGW  # it cannot join Slurm for now, so it goes on serving
    elif node.lend:
        pending = in_slurm.ours or in_slurm.absent or not seen.state or host.seen.occupants
        node.phase, closed = (Phase.LENDING, Closed.LENDING) if pending else (Phase.LENT, Closed.LENT)
        if seen.state and (in_slurm.takes_jobs or not lending.lacks_containers(node)):
            host.leaving = host.leaving or f"{host.name} is being lent"
    else:
        node.phase = Phase.LLMGW if in_slurm.free else Phase.RECLAIMING
        closed = Closed.SLURM_JOBS if in_slurm.busy else None
    if in_slurm.busy:
        host.leaving = host.leaving or f"Slurm runs jobs on {host.name}"
    if as_if_back:
        host.leaving = None
    else:
        host.closed = host.closed or closed
