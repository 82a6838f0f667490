"""Which side each of Slurm's nodes should be on, and which side it is on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from llmgw.model.desired import Model, NodeState
from llmgw.model.digest import digest
from llmgw.model.slurm import Phase, SeenSlurm, Slurm
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import clock, count
from llmgw.planner.lending.gpu_split import GpuSplit, mark_gpus, split_gpus
from llmgw.planner.lending.windows import Span, spans
from llmgw.planner.state.hosts import Closed, Host
from llmgw.protocol.slurm import SlurmNodeState

JOINING_TAKES = 60  # seconds from a configuration until every slurmd has registered
RETRY_AFTER = 60
ACQUIRING_TAKES = 60  # at most, from submitting placeholder jobs until they are sorted out
NOT_REPORTED = SeenSlurm()


class PoolChange(NamedTuple):
    """What lending by demand changes: by node, with the reason."""

    offer: Mapping[str, str] = {}
    withdraw: Mapping[str, str] = {}
    as_if_back: frozenset[str] = frozenset()  # for a trial: these nodes take replicas, whatever Slurm runs there


NO_CHANGE = PoolChange()


class _Ask(NamedTuple):
    """One reason to lend a node."""

    gpus: int | None  # None: the whole node
    why: str
    by_demand: bool = False


@dataclass(eq=False)
class LendState:
    host: Host
    seen: SeenSlurm
    in_slurm: SlurmNodeState
    window: Span | None  # the one that is open now, or else the next
    lend: bool = False  # whether Slurm should have the node, or some of its GPUs
    gpus: int | None = None  # how many, unless it should have the whole node
    split: GpuSplit | None = None  # only while the node is split, or is to be
    refusal: str | None = None  # why the GPUs that the config lends are not lent
    acquiring: bool = False  # a step is getting GPUs for llmgw
    why: str = ""
    by_demand: bool = False
    offered_now: bool = False  # this plan offers it
    withdrawn: bool = False  # this plan withdraws its offer
    phase: Phase = Phase.UNKNOWN


class Lending(NamedTuple):
    slurm: Slurm
    now: float
    nodes: list[LendState]  # those in `slurm.nodes`, and those that Slurm still knows
    joined_at: float  # when every slurmd should have registered

    def lacks_containers(self, node: LendState) -> bool:
        return bool(self.slurm.containers and not node.seen.containers)

    @property
    def hold_digest(self) -> str:
        return digest(self.slurm.placeholder_args)

    def retries_hold_at(self, node: LendState) -> float:
        failed = node.seen.hold_failed
        return failed.at + RETRY_AFTER if failed and failed.digest == self.hold_digest else 0

    def reserve_from(self, node: LendState) -> float | None:
        window = node.window
        by_window = window and window.opens <= self.now and node.host.name not in self.slurm.lent
        return window.closes if window and by_window and window.reserve else None

    def stays_until(self, node: LendState) -> float:
        """The earliest time at which lending by demand moves the node to the other side."""
        since = node.seen.offered_at if node.by_demand else node.seen.reclaimed_at
        return 0 if since is None else since + self.slurm.min_stay


def read_lending(
    slurm: Slurm, models: Sequence[Model], hosts: Sequence[Host], snapshot: Snapshot, change: PoolChange
) -> Lending:
    """Also sets `closed`, `leaving` and `undecided` on the hosts that Slurm has or is to have, and marks their GPUs."""
    windows = spans(slurm.windows, snapshot.taken_at)
    nodes = []
    for host in hosts:
        seen = host.seen.slurm or NOT_REPORTED
        if host.name in slurm.nodes or _known_to_slurm(seen):
            nodes.append(LendState(host, seen, seen.node_state, windows.get(host.name)))
    head = snapshot.node_named.get(slurm.controller or "")
    head_seen = (head.slurm if head else None) or NOT_REPORTED
    setups = [node.seen.setup for node in nodes] + [head_seen.setup]
    configured_at = max((setup.at for setup in setups if setup and setup.at), default=0)
    lending = Lending(slurm, snapshot.taken_at, nodes, configured_at + JOINING_TAKES)
    head_down = slurm.managed and bool(not head or not head.reachable or head_seen.failed)
    lent, pool = set(slurm.lent), set(slurm.pool)
    priorities = {name: model.priority for model in models for name in model.names} if slurm.lends_gpus else {}
    for node in nodes:
        name = node.host.name
        _choose_side(node, lending, name in lent, name in pool, change)
        if node.host.seen.reachable:
            _count_gpus(node, lending)
            _find_phase(node, lending, head_down, priorities, as_if_back=name in change.as_if_back)
    return lending


def _known_to_slurm(seen: SeenSlurm) -> bool:
    """A machine that only runs slurmctld reports no job and no state."""
    return bool(seen.state or seen.jobs or seen.sharing or (seen.jobs is None and seen != NOT_REPORTED))


def _choose_side(node: LendState, lending: Lending, lent: bool, in_pool: bool, change: PoolChange) -> None:
    """Of several reasons to lend a node, the first that lends the most counts."""
    name, window, slurm = node.host.name, node.window, lending.slurm
    node.offered_now = name in change.offer
    if name not in slurm.nodes or node.host.state is NodeState.DRAINED:
        node.why = "it is drained" if name in slurm.nodes else "it is no longer in Slurm"
        return
    asks = [_Ask(slurm.lent_gpus.get(name), "it is in slurm.lent")] if lent else []
    if window and window.opens <= lending.now:
        asks.append(_Ask(window.gpus, "its window is open"))
    is_offered = node.offered_now or (in_pool and node.seen.offered_at is not None)
    if is_offered and name not in change.withdraw and name not in change.as_if_back:
        why = change.offer.get(name, "Slurm had jobs pending for lack of nodes")
        asks.append(_Ask(slurm.pool_gpus.get(name), why, by_demand=True))
    node.withdrawn = name in change.withdraw
    if asks:
        node.lend = True
        node.gpus, node.why, node.by_demand = max(asks, key=lambda ask: ask.gpus or inf)
    elif node.withdrawn:
        node.why = change.withdraw[name]
    else:
        node.why = f"its window opens at {clock(window.opens)}" if window else "it is not in slurm.lent"


def _count_gpus(node: LendState, lending: Lending) -> None:
    """To lend all of a node's GPUs is to lend the node. A node that cannot lend single GPUs lends none."""
    seen, gpus = node.seen, node.seen.gpus
    if not node.gpus:
        return
    known = gpus.known if gpus else ()
    if node.gpus >= (sum(gpu.usable or gpu.seen.uuid in known for gpu in node.host.gpus.values()) or inf):
        node.gpus = None
        return
    if gpus and gpus.refusal:
        node.refusal = gpus.refusal
    elif gpus and node.gpus >= len(known):
        node.refusal = f"Slurm has only {count(len(known), 'GPU')} there; lend fewer, or the whole node"
    elif seen.hold_failed and lending.now < (again := lending.retries_hold_at(node)):
        node.refusal = f"{seen.hold_failed.message}; tried again at {clock(again)}"
    elif gpus and lending.lacks_containers(node):
        node.refusal = "it has no pyxis and enroot yet"
    if node.refusal:
        node.lend, node.gpus, node.why = False, None, "its GPUs cannot be lent"
    else:
        node.acquiring = seen.acquiring_at is not None and lending.now < seen.acquiring_at + ACQUIRING_TAKES


def _find_phase(
    node: LendState, lending: Lending, head_down: bool, priorities: Mapping[str, int], as_if_back: bool
) -> None:
    host, seen, in_slurm = node.host, node.seen, node.in_slurm
    closed, leaving = None, f"Slurm runs jobs on {host.name}" if in_slurm.busy and not seen.sharing else None
    if seen.gpus and in_slurm.known and (node.gpus or seen.sharing):
        node.split = split_gpus(host, seen, node.gpus or 0, priorities)
    if not in_slurm.known:
        host.undecided, closed, leaving = True, Closed.SLURM_UNKNOWN, None
    elif node.lend and not (seen.state or in_slurm.busy) and (seen.error or seen.failed or head_down or node.gpus):
        node.phase = Phase.LLMGW  # it cannot join Slurm for now, so it goes on serving
    elif node.split and (node.gpus or not node.lend):
        closed, leaving = _split_phase(node, node.split, as_if_back), None
    elif node.lend and node.gpus:
        host.undecided, closed = True, Closed.SLURM_UNKNOWN
    elif node.lend:
        pending = in_slurm.ours or in_slurm.absent or not seen.state or host.seen.occupants or seen.sharing
        node.phase, closed = (Phase.LENDING, Closed.LENDING) if pending else (Phase.LENT, Closed.LENT)
        if seen.state and (in_slurm.takes_jobs or not lending.lacks_containers(node)):
            leaving = f"{host.name} is being lent"
    else:
        node.phase = Phase.LLMGW if in_slurm.free else Phase.RECLAIMING
        closed = Closed.SLURM_JOBS if in_slurm.busy else None
    if not as_if_back:
        host.leaving = host.leaving or leaving
        host.closed = host.closed or closed or (Closed.SLURM_DRAINED if in_slurm.theirs else None)


def _split_phase(node: LendState, split: GpuSplit, as_if_back: bool) -> Closed | None:
    """A GPU that no placeholder job holds takes work only on a node with no job, which this plan then drains."""
    in_slurm = node.in_slurm
    unheld_too = as_if_back or not (in_slurm.busy or node.acquiring)
    available = split.keep - split.preempted if unheld_too else split.keep & split.held
    mark_gpus(node.host, split, None if unheld_too and not node.lend else available)
    if not node.lend or (split.missing and in_slurm.busy and not split.exposed):
        node.phase = Phase.RECLAIMING
    else:
        is_done = split.held == split.keep and not (split.exposed or in_slurm.ours or in_slurm.absent)
        node.phase = Phase.LENT if is_done else Phase.LENDING
    return None if unheld_too or split.held else Closed.SLURM_JOBS
