"""What holds only while something is fetched: the variables of `download_env`, and the relay to the controller.

They are kept from all else that a preparer does, such as running a converter, or passing PATH on to the engine.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Callable, TypeVar

from llmgw.agent import claims
from llmgw.agent.home import Home
from llmgw.agent.relay.client import Relay
from llmgw.protocol.downloads import LEASE_HOLDER, RELAYED_HUB, SECRET_PREFIX, Downloads, with_both_cases
from llmgw.protocol.errors import ErrorKind, Refusal

T = TypeVar("T")
RELAY_TIMEOUT = 120.0  # long enough for a standby controller to take over
PEERS_TIMEOUT = 45.0  # then the node asks the hub itself
_MAX_RELAYS = 10
_USUAL: Downloads = {"env": {}, "secrets": {}, "peers": False, "by_controller": False, "relay": LEASE_HOLDER}


class Fetcher:
    def __init__(self, home: Home, settings: Downloads | None, show: Callable[[str], None]) -> None:
        self._home, self._settings, self._show = home, settings or _USUAL, show
        secrets = {name: os.environ.pop(SECRET_PREFIX + name, "") for name in self._settings["secrets"]}
        self._env = with_both_cases({**self._settings["env"], **secrets})

    def fetch(self, work: Callable[[Relay | None], T], *, with_peers: bool = False) -> T:
        """Does the work again if it fails because the controller went away, so it must be able to resume."""
        for tries_left in reversed(range(_MAX_RELAYS)):
            with ExitStack() as stack:
                relay = self._relay(stack, with_peers and self._settings["peers"])
                proxy = self._through(relay) if relay and self._settings["by_controller"] else {}
                stack.enter_context(_environment({**self._env, **proxy}))
                try:
                    return work(relay)
                except Refusal as refusal:
                    if not (relay and tries_left and relay.has_ended()):
                        cause = refusal.cause.replace(RELAYED_HUB, "the hub's ")
                        cause = cause.replace(relay.password, "***") if relay else cause
                        raise Refusal(cause, refusal.kind, refusal.fix) from None
        raise AssertionError

    def _through(self, relay: Relay) -> dict[str, str]:
        """The node reaches the hosts under NO_PROXY by itself. That cannot be all of them."""
        for_all = (name for name in ("NO_PROXY", "no_proxy") if self._env.get(name, os.environ.get(name)) == "*")
        return with_both_cases(relay.proxy_env) | dict.fromkeys(for_all, "")

    def _relay(self, stack: ExitStack, for_peers: bool) -> Relay | None:
        owner, is_needed = self._settings["relay"], self._settings["by_controller"]
        if not (is_needed or for_peers):
            return None
        if claim := claims.want_relay(self._home, owner):
            stack.enter_context(claim)
        if not (relay := Relay.find(self._home, owner, 3)):
            self._show("waiting for the controller to connect for its downloads")
            relay = Relay.find(self._home, owner, RELAY_TIMEOUT if is_needed else PEERS_TIMEOUT)
        if relay:
            return stack.enter_context(closing(relay))
        if is_needed:
            fix = "`llmgw run`, `apply` or `prefetch` must be running, and able to log in a second time"
            raise Refusal("no controller has connected to fetch for this node", ErrorKind.DOWNLOAD, fix)
        print("llmgw: no controller has connected to name a peer, so this node asks the hub", flush=True)
        return None


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
