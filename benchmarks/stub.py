"""An engine that costs next to nothing: it answers at once, and streams as many events as `max_tokens` says."""

import asyncio
import json
import re
import sys
import time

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
COUNTS = f"data: {json.dumps(DELTA | {'choices': [], 'usage': USAGE})}\n\n".encode()
PACE = 0.04  # between a stream's events: 25 tokens a second


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Stub(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.head = transport, httptools.HttpRequestParser(self), b""
        self.writable = asyncio.Event()
        self.writable.set()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.head = data if len(data) < 4096 else b""

    def on_message_complete(self):
        if re.search(rb'"stream": ?true', self.head):
            events = int(re.search(rb'"max_tokens": ?(\d+)', self.head)[1])
            self.task = asyncio.ensure_future(self.stream(events, self.head))
        else:
            self.transport.write(ANSWER)
        self.head = b""

    def pause_writing(self):
        self.writable.clear()

    def resume_writing(self):
        self.writable.set()

    async def stream(self, events, request):
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        flood, due = b"flood" in request, time.monotonic()
        data = chunk(EVENT) * (500 if flood else 1)
        for _ in range(events):
            await self.writable.wait()
            if self.transport.is_closing():
                return
            self.transport.write(data)
            due += PACE if events < 1000 else 1
            await asyncio.sleep(0 if flood else due - time.monotonic())
        counts = chunk(COUNTS) if b"include_usage" in request else b""
        self.transport.write(counts + chunk(b"data: [DONE]\n\n") + chunk(b""))


async def main():
    port = int(sys.argv[sys.argv.index("--port") + 1])
    await (await asyncio.get_running_loop().create_server(Stub, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
