"""One try of a request at one replica."""

from contextlib import suppress

from llmgw.gateway.call import Call
from llmgw.gateway.connections import Connection, Overdue
from llmgw.gateway.routes import Route
from llmgw.protocol.launch import addressed


class Exchange:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.connection: Connection | None = None
        self.delivered = False  # the engine may have worked on the request
        self.first = b""  # the first part of the answer's body
        self.read_all = self.asks_for_usage = False
        self.name_in_engine = ""

    async def begin(self, call: Call) -> None:
        """Sends the request, and waits for the answer to begin. Raises OSError, or Overdue."""
        route, payload = self.route, call.payload
        model_fields = addressed(route.api, route.view["model"], call.adapter, route.adapters)
        self.asks_for_usage = call.asks_for_usage and not route.api.get("counts_streams")
        body, self.name_in_engine = payload.encoded(model_fields, self.asks_for_usage), model_fields["model"]
        route.path = call.request.path
        for fresh in False, True:
            connection = self.connection = await route.connections.take(fresh)
            try:
                connection.send(route.head(route.path, payload.content_type, len(body)), body)
                self.delivered = True
                self.first = await connection.read()
                return
            except OSError:
                if connection.status or not connection.reused or route.withdrawn:
                    raise
                self.close()  # the engine had closed this connection for being idle

    async def keep_waiting(self) -> None:
        """After Overdue."""
        assert self.connection
        while True:
            with suppress(Overdue):
                self.first = await self.connection.read()
                return

    def close(self) -> None:
        if connection := self.connection:
            self.connection = None
            self.route.connections.release(connection, self.read_all)
