"""An engine that costs next to nothing: it answers at once, and streams as many events as `max_tokens` says."""

import asyncio
import json
import re
import sys

import httptools
import uvloop

USAGE = {"prompt_tokens": 250, "completion_tokens": 20, "total_tokens": 270}
CHOICE = {"index": 0, "message": {"role": "assistant", "content": "word " * 20}, "finish_reason": "stop"}
BODY = json.dumps({"id": "x", "object": "chat.completion", "model": "m", "choices": [CHOICE], "usage": USAGE}).encode()
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
DELTA = {
    "id": "x",
    "object": "chat.completion.chunk",
    "model": "m",
    "choices": [{"index": 0, "delta": {"content": "word"}}],
}
EVENT = f"data: {json.dumps(DELTA)}\n\n".encode()
PACE = 0.02  # between a stream's events, so that each travels alone


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Stub(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.head = transport, httptools.HttpRequestParser(self), b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.head = data if len(data) < 4096 else b""

    def on_message_complete(self):
        if re.search(rb'"stream": ?true', self.head):
            events = int(re.search(rb'"max_tokens": ?(\d+)', self.head)[1])
            self.task = asyncio.ensure_future(self.stream(events, b"flood" in self.head))
        else:
            self.transport.write(ANSWER)
        self.head = b""

    async def stream(self, events, flood):
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for _ in range(events):
            if self.transport.is_closing():
                return
            if not self.transport.get_write_buffer_size():
                self.transport.write(chunk(EVENT * (5000 if flood else 1)))
            await asyncio.sleep(PACE if events < 1000 or flood else 1)
        self.transport.write(chunk(b"data: [DONE]\n\n") + chunk(b""))


async def main():
    port = int(sys.argv[sys.argv.index("--port") + 1])
    await (await asyncio.get_running_loop().create_server(Stub, "127.0.0.1", port, backlog=4096)).serve_forever()


uvloop.run(main())
