"""The relays of one round of downloads, which share a tracker and a certificate."""

import logging
import re
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from urllib.parse import urlsplit

from llmgw.agent.prepare.hub import Hub
from llmgw.agent.relay.channels import Channels
from llmgw.agent.threads import background
from llmgw.control.downloads import env_of_repo, on_controller, plain
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.control.launch import weights_settings
from llmgw.control.relay import proxy
from llmgw.control.relay.credentials import new_credentials
from llmgw.control.relay.tracker import Tracker
from llmgw.model.desired import Desired
from llmgw.model.snapshot import SeenNode
from llmgw.protocol.downloads import Inquiry, Referral, RelayOffer
from llmgw.transport.link import Link
from llmgw.transport.pipe import Unreachable

REDIAL_AFTER = 3.0
log = logging.getLogger("llmgw")


class Round:
    def __init__(self, fleet: Fleet, owner: str, desired: Desired) -> None:
        self.fleet, self.owner, self.desired, self.closed = fleet, owner, desired, False
        self.credentials = new_credentials()
        self._relays: dict[str, _Relay] = {}
        self._tracker, self._lock = Tracker(), threading.RLock()
        self._hubs: dict[object, Hub] = {}

    def relay_on(self, session: NodeSession) -> "_Relay":
        """It may still be connecting, or may have failed to just now."""
        with self._lock:
            relay = self._relays.get(session.name)
            if not relay or relay.is_over:
                if relay:
                    relay.close()
                relay = self._relays[session.name] = _Relay(self, session, is_first=not relay)
            return relay

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for relay in self._relays.values():
                relay.close()

    def hub(self, env: Mapping[str, str]) -> Hub:
        with self._lock:
            if (key := frozenset(env.items())) not in self._hubs:
                self._hubs[key] = Hub(env)
            return self._hubs[key]

    def refer(self, node: str, inquiry: Inquiry) -> Referral:
        """A peer that has finished its own downloads may have no relay any more, and gets one now."""
        sessions = {session.name: session for session in self.fleet.reachable() if session.node.weights.peers}
        seeders = [name for name, session in sessions.items() if _has(session.report["weights"], inquiry["source"])]
        outcome = inquiry["outcome"]
        while True:
            with self._lock:
                peer = self._tracker.refer(node, inquiry["file"], outcome, sessions, seeders)
            if not peer:
                return {}
            if (link := self.relay_on(sessions[peer]).await_link()) and link.peer_port:
                address = SeenNode(peer, address=link.address).address_of(sessions[peer].node)
                return {"node": peer, "address": address, "port": link.peer_port}
            outcome = "lost"


def _has(weights: Mapping[str, str], source: str) -> bool:
    """A node may have fetched the weights before a lock file pinned them."""
    unpinned, _, commit = source.rpartition("@")
    return source in weights or weights.get(unpinned) == commit


class _Relay:
    """One node's. It is the `Site` of that node's proxy."""

    def __init__(self, round: Round, session: NodeSession, *, is_first: bool) -> None:
        self.password = secrets.token_hex(16)
        self._round, self._session = round, session
        self._link: Link | None = None
        self._channels: Channels | None = None
        self._dialled, self._dialled_at = threading.Event(), 0.0
        background(self._run, is_first)

    def _run(self, is_first: bool) -> None:
        round, node = self._round, self._session.node
        offer: RelayOffer = {
            "owner": round.owner,
            "password": self.password,
            "credentials": round.credentials if node.weights.peers else None,
            "weights": weights_settings(node)["path"],
        }
        try:
            self._link = round.fleet.dialer.dial_relay(round.desired.name, node, offer)
            self._channels = Channels(self._link.pipe.send, self._link.pipe.receive)
        except Unreachable as error:
            if is_first:
                log.warning("%s gets no relay for its downloads: %s", node.name, error)
        finally:
            self._dialled_at = time.monotonic()
            self._dialled.set()
        if self._channels and not round.closed:
            self._channels.run(self._accept)
        self.close()

    def _accept(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        background(proxy.serve, self, theirs)
        return ours

    @property
    def is_over(self) -> bool:
        is_up = self._channels and self._channels.is_alive
        return self._dialled.is_set() and not is_up and time.monotonic() > self._dialled_at + REDIAL_AFTER

    def await_link(self) -> Link | None:
        self._dialled.wait()
        return self._link if self._link and not self._link.closed else None

    def close(self) -> None:
        if self._link:
            self._link.close()

    @property
    def may_fetch(self) -> bool:
        return self._session.node.weights.by_controller

    def hub(self, repo: str) -> Hub:
        desired = self._round.desired
        return self._round.hub(on_controller(desired, self._session.node, env_of_repo(desired, repo)))

    def env(self) -> Mapping[str, str]:
        return on_controller(self._round.desired, self._session.node, {})

    def names(self, host: str, port: int) -> bool:
        return (host, port) in self._addresses_in_config

    @cached_property
    def _addresses_in_config(self) -> set[tuple[str | None, int]]:
        node, found = self._session.node, set()
        texts = [*plain(node.env).values(), *plain(node.download_env).values()]
        texts += [settings.repository or "" for settings in node.engines.values()]
        texts += [f"https://{registry}" for registry in node.registries]
        for url in map(urlsplit, re.findall(r"https?://[\w.:@%-]+", " ".join(texts))):
            with suppress(ValueError):
                found.add((url.hostname, url.port or (443 if url.scheme == "https" else 80)))
        return found

    def refer(self, inquiry: Inquiry) -> Referral:
        return self._round.refer(self._session.name, inquiry)
