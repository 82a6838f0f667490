import asyncio
import json
import os
import socket
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence

import uvloop

from llmgw.cli import options
from llmgw.cli.render.output import show_error
from llmgw.control.loop.monitor import log, log_as_json
from llmgw.control.loop.poller import ConfigPoller
from llmgw.gateway.server import Server, Worker
from llmgw.model.codec import decode, encode
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.source.origin import Origin

EXAMPLE = "llmgw gateway -C git@example.org:ops/fleet.git"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--listen", metavar="HOST:PORT", type=options.address, help="instead of gateway.listen")
    parser.add_argument("--interval", type=options.duration, default=30, help="how often to fetch (default: 30s)")
    # For `llmgw run`. The source comes on stdin, since a URL may hold a token. The gateway exits when stdin closes.
    parser.add_argument("--attached", action="store_true", help=SUPPRESS)
    parser.add_argument("--worker", type=int, help=SUPPRESS)  # for a further worker: its socket to the first process


def run(args: Namespace) -> None:
    origin = decode(Origin, json.loads(sys.stdin.readline())) if args.attached else options.origin(args)
    log_as_json()
    desired = _initial_config(origin) if args.worker is None else None
    poller = ConfigPoller(origin, options.git_cache(), args.interval)

    async def spawn(sock: int, inherited: Sequence[int]) -> asyncio.subprocess.Process:
        flags = ["--attached", "--interval", f"{args.interval:f}", "--worker", str(sock)]
        command = [sys.executable, "-P", "-m", "llmgw", "gateway", *flags]
        child = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, pass_fds=[sock, *inherited])
        assert child.stdin
        child.stdin.write(json.dumps(encode(origin)).encode() + b"\n")
        child.stdin.close()
        return child

    async def serve() -> None:
        poller.start()
        if not desired:
            return await Worker(poller).serve(socket.socket(fileno=args.worker))
        server = Server(poller, desired, args.listen, spawn)
        if args.attached:
            server.stop_on_eof(sys.stdin.fileno())
        return await server.serve()

    # Threads call into the event loop until the process ends, and one may still wait for its node. So the loop is never
    # closed, and the process ends without waiting for them.
    try:
        uvloop.new_event_loop().run_until_complete(serve())
    except LlmgwError as error:
        if args.attached:
            log.warning("the gateway cannot start: %s", error)
        else:
            show_error(error.printed())
        os._exit(1)
    os._exit(0)


def _initial_config(origin: Origin) -> Desired:
    """If git is down or its tip is invalid, uses the newest cached commit: older ones may list removed API keys."""
    cache = options.git_cache()
    try:
        return origin.read(cache, urgent=True)
    except LlmgwError:
        nearest = origin.nearest_cluster(cache)
        if not (nearest and nearest.commit):
            raise
        return origin.read_cached(cache, nearest.commit.sha) or nearest
