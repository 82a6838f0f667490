"""Many streams, and clients that stall."""

import asyncio
import resource
import select
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from llmgw.gateway import uploads
from llmgw.gateway.errors import ApiError
from tests.support.client import connect, metric, post, talk
from tests.support.live import kill
from tests.support.tools import eventually, program


def test_1200_streams_to_a_node_that_allows_1024_open_files_succeed_or_wait(live, sshd):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sshd.prefix = [program("prlimit"), "--nofile=1024:1024"]
    sshd.restart()
    live.cluster["gateway"]["max_per_replica"] = 400
    live.node(via=sshd).model(replicas=3, env={"STANDIN_GATHERS": str(live.root / "resume")}).apply()
    gateway = live.gateway()

    async def run():
        async def one(session):
            async with session.post(f"{gateway.url}/v1/chat/completions", json=talk("a", stream=True)) as response:
                return (await response.text()).endswith("data: [DONE]\n\n")

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            answers = asyncio.gather(*(one(session) for _ in range(1200)))
            await asyncio.to_thread(eventually, lambda: metric(gateway, "in_flight") == 1200, 90)
            [tunnel] = sshd.agents(b"llmgw-tunnel")
            await asyncio.to_thread(eventually, lambda: len(list(Path(f"/proc/{tunnel}/fd").iterdir())) == 1024)
            (live.root / "resume").touch()
            return await answers

    assert asyncio.run(run()) == [True] * 1200
    kill(*sshd.agents(b"llmgw-tunnel"))
    eventually(lambda: post(gateway, talk("hello"))[0] == 200)


def test_stalled_uploads_hold_a_bounded_amount_of_memory_and_block_nobody(live):
    live.node().model().apply()
    gateway, head = live.gateway(), b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % 2**25
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(gateway)) for _ in range(24)]
        for each in stalled:
            each.sendall(head + bytes(31 * 2**20))
        assert post(gateway, talk("x" * 2**24))[0] == 200
        refused = eventually(lambda: len(found := select.select(stalled, [], [], 0)[0]) >= 16 and found)
        assert {each.recv(12) for each in refused} == {b"HTTP/1.1 408"}
        peak_kb = int(Path(f"/proc/{gateway.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        assert peak_kb < 24 * 31 * 1024


@pytest.mark.parametrize("trickles", [False, True])
def test_a_body_that_stalls_or_trickles_runs_out_of_time(monkeypatch, trickles):
    monkeypatch.setattr(uploads, "LONGEST_UPLOAD" if trickles else "STALLED_AFTER", 0.1)

    async def handle(request):
        try:
            return web.Response(body=await uploads.Uploads().read(request, 2**20))
        except ApiError as error:
            return error.response("/")

    async def run():
        server = await asyncio.get_running_loop().create_server(web.Server(handle), "127.0.0.1", 0)
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\n")
        answer = asyncio.ensure_future(asyncio.wait_for(reader.readline(), 15))
        while trickles and not answer.done():
            writer.write(b"x")
            await asyncio.sleep(0.01)
        line = await answer
        writer.close(), server.close()
        return line

    assert b" 408 " in asyncio.run(run())
