"""Builds a snapshot from the agents' reports and the cluster state."""

import time
from collections.abc import Iterator
from dataclasses import replace
from math import inf

from llmgw.agent.claims import node_key
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.seen import SeenNodes
from llmgw.control.fleet.session import NodeSession
from llmgw.control.fleet.state import ReplicatedState
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.plan import Forget
from llmgw.model.slurm import SeenSlurm
from llmgw.model.snapshot import Cause, SeenNode, SeenReplica, Snapshot, State
from llmgw.model.steps.replicas import Start

REFRESH_LAST_SEEN_AFTER = 300.0  # seconds after which a node's entry is rewritten even if nothing changed


class Observer:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.cluster_state = fleet, ReplicatedState(fleet)
        self.watching_since = -inf  # by the monotonic clock; no node counts as unreachable from before then
        self._heard_at: dict[str, float] = {}  # by node, on the same clock
        self._seen = SeenNodes()
        self._stored: dict[str, object] = {}  # by key: a node as it was last seen, and the entry that says the same

    def snapshot(self, *, store_last_seen: bool = True) -> Snapshot:
        """A snapshot of the latest reports.

        It also stores in the cluster state what each node last reported, and since when a node has been unreachable.
        """
        self.cluster_state.read()
        now = round(time.time(), 3)
        sessions = dict(self.fleet.sessions)
        names = {*sessions, *(key[5:] for key in self.cluster_state.entries if key.startswith("node/"))}
        known = {node_key(self.fleet.cluster.name, name) for name in names}
        timeless = self._seen.of([session for session in sessions.values() if session.reachable], known)
        seen = {node.name: replace(node, last_seen=now) for node in timeless}
        self._heard_at |= dict.fromkeys(seen, time.monotonic())
        for node in timeless:
            self._store_last_seen(node, now)
        for key, refused in self.cluster_state.values("refused", SeenReplica).items():
            host = seen.get(key.partition("/")[0])
            if host and all(replica.id != refused.id for replica in host.replicas):
                seen[host.name] = replace(host, replicas=(*host.replicas, refused))
        unreachable = [self._unreachable_node(session, now) for name, session in sessions.items() if name not in seen]
        if store_last_seen:
            self.cluster_state.write()
        nodes = sorted([*seen.values(), *unreachable, *self._removed_nodes(seen)], key=lambda node: node.name)
        views = (view for name in seen for view in sessions[name].report["replicas"])
        return Snapshot(
            cluster=self.fleet.cluster.name,
            taken_at=now,
            nodes=tuple(nodes),
            cluster_state=self.cluster_state.view(),
            launches={view["digest"]: view["settings"] for view in views if view["digest"] and view["settings"]},
        )

    def _store_last_seen(self, node: SeenNode, now: float) -> None:
        key = f"node/{node.name}"
        is_due = self._is_noted_unreachable(node.name) or self.cluster_state.age(key) > REFRESH_LAST_SEEN_AFTER
        if not is_due and self._stored.get(key) == (node, self.cluster_state.get(key)):
            return
        brief = replace(
            node,
            last_seen=now,
            gpus=tuple(replace(gpu, foreign_mib=0, foreign_processes=()) for gpu in node.gpus),
            replicas=tuple(replace(r, message="") if r.live else r for r in node.replicas),
            trainers=tuple(replace(t, message="", training=None) if t.live else t for t in node.trainers),
            weights=(),
            pinned_weights=(),
            slurm=_slurm_while_unreachable(node.slurm),
        )
        last_seen, before = encode(brief), self.cluster_state.get(key) or {}
        if is_due or {**before, "last_seen": last_seen["last_seen"]} != last_seen:
            # The entry of a node with replicas never expires, so that removing the node from the config is noticed.
            rank = max(self.cluster_state.rank_of(f"{kind}/{node.name}") for kind in ("node", "silence"))
            self.cluster_state.put(key, last_seen, [max(time.time(), rank + 0.001)], lasting=bool(node.occupants))
        self._stored[key] = node, self.cluster_state.get(key)

    def note_refusal(self, step: Start, message: str) -> None:
        """Stores a refused start as a failed replica, so that the next attempt backs off and tries another node.

        The node itself keeps no record of a start that it refused.
        """
        kept = {
            key: getattr(step, key)
            for key in ("model", "profile", "gpus", "digest", "definition", "attempt", "crashes", "baseline")
        }
        failed = SeenReplica(
            step.replica, state=State.FAILED, since=round(time.time(), 3), message=message, cause=Cause.DOWNLOAD, **kept
        )
        self.cluster_state.put(f"refused/{step.node}/{step.replica}", encode(failed))

    def forget_refusal(self, record: Forget) -> None:
        if self.cluster_state.get(key := f"refused/{record.node}/{record.replica}"):
            self.cluster_state.put(key, None)

    def note_target(self, desired: Desired, newest_at: float | None = None) -> None:
        """Records the target revision. Gateways then stop routing to the nodes that it has removed."""
        self.cluster_state.note_target(desired, newest_at)
        for name, _ in self.cluster_state.under("node"):
            if name not in desired.node_named and name not in self.fleet.sessions:
                self._note_unreachable(name)

    def _last_seen(self, name: str) -> SeenNode:
        last_seen = self.cluster_state.value(f"node/{name}", SeenNode) or SeenNode(name)
        return replace(last_seen, name=name, reachable=False)

    def _note_unreachable(self, name: str) -> None:
        """The node counts as unreachable from the first failed attempt, since nobody may have tried earlier."""
        last_seen = self.cluster_state.rank_of(f"node/{name}")
        lasting = "expires" not in self.cluster_state.entries.get(f"node/{name}", {"expires": 0})
        self.cluster_state.put_first(f"silence/{name}", round(time.time(), 3), [last_seen], lasting=lasting)

    def _is_noted_unreachable(self, name: str) -> bool:
        state = self.cluster_state
        return f"silence/{name}" in state.entries and state.rank_of(f"silence/{name}") >= state.rank_of(f"node/{name}")

    def _unreachable_since(self, name: str) -> float | None:
        key, state = f"silence/{name}", self.cluster_state
        return round((state.get(key) or 0) + state.skew(key), 3) if self._is_noted_unreachable(name) else None

    def _unreachable_node(self, session: NodeSession, now: float) -> SeenNode:
        self._note_unreachable(session.name)
        # Another controller's note of an earlier silence may arrive late.
        earliest = max(self.watching_since, self._heard_at.get(session.name, -inf))
        watching_since = round(now - (time.monotonic() - earliest), 3)
        since = max(min(self._unreachable_since(session.name) or now, now), watching_since)
        last_seen = SeenNode(session.name, reachable=False) if session.twin else self._last_seen(session.name)
        return replace(last_seen, silent_since=since, error=str(session.error))

    def _removed_nodes(self, seen: dict[str, SeenNode]) -> list[SeenNode]:
        """Nodes that left the config with replicas or jobs on them, other than by being renamed."""
        gone = [
            replace(self._last_seen(name), silent_since=self._unreachable_since(name))
            for name, _ in self.cluster_state.under("node")
            if name not in self.fleet.sessions
        ]
        present = {mark for node in seen.values() for mark in _marks(node)} if gone else set()
        for node in gone:
            if not present.isdisjoint(_marks(node)):
                self.cluster_state.put(f"node/{node.name}", None)
        return [node for node in gone if self.cluster_state.get(f"node/{node.name}") and node.occupants]


def _marks(node: SeenNode) -> Iterator[object]:
    """What only one machine can have, and so shows which it is under any name."""
    yield from (replica.id for replica in node.replicas if replica.parts == 1)
    yield from ((trainer.id, trainer.rank, trainer.nodes) for trainer in node.trainers if trainer.nodes)


def _slurm_while_unreachable(slurm: SeenSlurm | None) -> SeenSlurm | None:
    """The part of a node's Slurm report that stays true while the node is unreachable."""
    if not slurm or not slurm.setup:
        return None
    return SeenSlurm(slurm.hardware, slurm.hostname, containers=slurm.containers, setup=replace(slurm.setup, listed=()))
