"""What all of a gateway's workers have in common. The first process keeps it, and the others ask there."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from llmgw.gateway.ledger import Ledger, Used
from llmgw.gateway.metrics import Reading
from llmgw.gateway.peer import Peer
from llmgw.gateway.usage_sync import first_day_kept
from llmgw.model.gateway import ApiKey, Team
from llmgw.model.usage import GROUPS, summed


class Accounts(Protocol):
    def admit(self, ticket: str, key: ApiKey, team: Team | None) -> Awaitable[None]:
        """Raises ApiError if the request is over a limit. `finish` must follow either way."""

    def finish(self, ticket: str, used: Used | None) -> None: ...

    def usage(self) -> Awaitable[list[dict[str, Any]]]:
        """Of all gateways in the last days, by team, API key, model and day."""

    def reading(self) -> Awaitable[Reading]:
        """The metrics of all workers together."""


class OwnAccounts:
    def __init__(self, ledger: Ledger, reading: Callable[[], Awaitable[Reading]]) -> None:
        self._ledger, self._reading = ledger, reading

    def admit(self, ticket: str, key: ApiKey, team: Team | None) -> Awaitable[None]:
        return self._ledger.admit(ticket, key, team)

    def finish(self, ticket: str, used: Used | None) -> None:
        self._ledger.finish(ticket, used)

    async def usage(self) -> list[dict[str, Any]]:
        since = first_day_kept()
        return summed([sheet for sheet in self._ledger.sheets() if sheet["name"] >= since], GROUPS)

    def reading(self) -> Awaitable[Reading]:
        return self._reading()


class AskedAccounts:
    def __init__(self, first: Peer) -> None:
        self._first = first

    def admit(self, ticket: str, key: ApiKey, team: Team | None) -> Awaitable[None]:
        return self._first.call("admit", ticket, key, team)

    def finish(self, ticket: str, used: Used | None) -> None:
        self._first.tell("finish", ticket, used)

    def usage(self) -> Awaitable[list[dict[str, Any]]]:
        return self._first.call("usage")

    def reading(self) -> Awaitable[Reading]:
        return self._first.call("reading")
