"""Tries the nodes that the newest commit adds, renames or reaches in another way, before that commit is the target.

That shows what clients would lose by the commit. It also lets a commit repair the way to a node.
"""

from dataclasses import replace

from llmgw.control.fleet.connections import Fleet, connection_settings
from llmgw.control.fleet.seen import seen_node
from llmgw.model.desired import Desired, Node
from llmgw.model.snapshot import SeenNode, Snapshot


class NodeChanges:
    def __init__(self, fleet: Fleet, config: Desired) -> None:
        self._fleet = fleet
        self._trial = Fleet(replace(config, nodes=()), dialer=fleet.dialer)
        self._trial.changed = fleet.changed
        self._compared: tuple[Desired, Desired | None] = config, None
        self._was_cut_off = False  # no node answered when those two were compared
        self._configured: tuple[Desired, list[Node]] | None = None

    @property
    def changes(self) -> int:
        return self._trial.changes

    @property
    def all_tried(self) -> bool:
        return all(session.tried for session in self._trial.sessions.values())

    def follow(self, config: Desired, newest: Desired | None) -> bool:
        """Sets the nodes that the fleet connects to, and says whether they have changed."""
        newest = newest if newest and newest.name == config.name else None
        cut_off = all(session.down for session in self._fleet.sessions.values())
        if config is not self._compared[0] or newest is not self._compared[1] or (cut_off and not self._was_cut_off):
            self._compared, self._was_cut_off = (config, newest), cut_off
            # Key files in the repo have a new path at every commit, so they count only when no node answers.
            settings_of = _with_key_files if cut_off else connection_settings
            settings = {node.name: settings_of(node) for node in config.nodes}
            changed = [node for node in (newest or config).nodes if settings.get(node.name) != settings_of(node)]
            self._trial.configure(replace(newest or config, nodes=tuple(changed)))
        self._trial.redial()
        self._trial.heartbeat()
        adopted = self._adopted(config)
        if self._configured and self._configured[0] is config and self._configured[1] == adopted:
            return False
        self._configured = config, adopted
        nodes = {**config.node_named, **{node.name: node for node in adopted}}
        self._fleet.configure(replace(config, nodes=tuple(nodes[name] for name in sorted(nodes))))
        return True

    def _adopted(self, config: Desired) -> list[Node]:
        """The newest commit's nodes that answer, and that lead where no node of the config does."""
        if not (answering := self._trial.reachable()):
            return []
        sessions = self._fleet.sessions
        own = [
            sessions[node.name]
            for node in config.nodes
            if node.name in sessions and connection_settings(node) == connection_settings(sessions[node.name].node)
        ]
        if not all(session.tried for session in own):
            return self._configured[1] if self._configured and self._configured[0] is config else []
        taken = {session.link.identity for session in own if session.link and not session.down}
        twins = {session.twin.name for session in own if session.twin}
        working = {session.name for session in own if not session.down}
        return [
            session.node
            for session in answering
            if session.link and session.link.identity not in taken and session.name not in twins | working
        ]

    def lockout(self, newest: Desired) -> str | None:
        """Says so if some node answers now, and none would under the newest commit."""
        known = {**self._fleet.sessions, **self._trial.sessions}
        sessions = [known[node.name] for node in newest.nodes if node.name in known]
        if not sessions or not self._fleet.reachable() or any(session.reachable for session in sessions):
            return None
        return f"none of its nodes answers ({sessions[0].name}: {sessions[0].error})"

    def as_newest_sees_it(self, snapshot: Snapshot) -> Snapshot:
        """What ran on a node that the newest commit no longer leads to stays in the snapshot, as on a removed node."""
        nodes, now = dict(snapshot.node_named), snapshot.taken_at
        for name, session in self._trial.sessions.items():
            if before := nodes.get(name):
                nodes[f"{name} (before)"] = replace(before, name=f"{name} (before)")
            unreachable = SeenNode(name, reachable=False, silent_since=now)
            nodes[name] = seen_node(session, now, set()) if session.reachable else unreachable
        return replace(snapshot, nodes=tuple(nodes[name] for name in sorted(nodes)))


def _with_key_files(node: Node) -> object:
    return connection_settings(node), node.ssh
