"""The gateway beside vllm-router: `python -m benchmarks.gateway [cost|workers|memory|affinity]`."""

import asyncio
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httptools
import uvloop

from benchmarks.measure import PEERS, cpu_seconds, pip_program
from benchmarks.stub import EVENT, chunk
from tests.support.client import metric, post, talk
from tests.support.live import Live
from tests.support.sshd import Sshd
from tests.support.tools import DOWNLOAD_ENV, ROOT, descendants, eventually, free_port

CLIENTS, STREAMS, ROUNDS, EVENTS = 32, 400, 5, 100
SENTENCE = 'She said "the lab is on the third floor", and left.\n'


def prompt(size):
    return (SENTENCE * size)[:size]


class Counting:
    def __init__(self):
        self.parser, self.complete, self.size = httptools.HttpResponseParser(self), False, 0

    def on_body(self, data):
        self.size += len(data)

    def on_message_complete(self):
        self.complete = True


async def send(proxy, body):
    data = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {proxy.key}\r\n"
    request = f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    return request, *await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))


async def load(proxy, body, requests, clients):
    async def one_client(number):
        request, reader, writer = await send(proxy, body)
        await asyncio.sleep(0.04 * number / clients)  # so that the streams' events are spread evenly
        answer = Counting()
        for _ in range(requests // clients):
            answer.complete = False
            writer.write(request)
            while not answer.complete:
                data = await reader.read(2**16)
                assert data
                answer.parser.feed_data(data)
            assert answer.parser.get_status_code() == 200
        writer.close()

    await asyncio.gather(*map(one_client, range(clients)))


@contextmanager
def gateway(folder, tunnel, workers=1):
    folder.mkdir()
    with Live(folder) as live, Sshd(folder / "sshd") as sshd:
        live.cluster["engines"]["vllm"]["command"] = [sys.executable, str(ROOT / "benchmarks/stub.py")]
        made = live.node(via=sshd).model(engine="vllm").json("key", "new", "bench", "--team", "bench")
        limits = {"tokens_per_day": 10**12, "max_concurrent": 10**5}
        key = made["entry"] | limits | {"requests_per_minute": 10**8}
        live.cluster["gateway"] |= {"keys": [key], "teams": {"bench": limits}, "workers": workers}
        live.cluster["gateway"] |= {"direct": not tunnel, "max_per_replica": 2000}
        live.apply()
        running = live.gateway("--interval", "30s")
        eventually(lambda: len(running.events("worker_started")) == workers - 1)
        pids = [running.process.pid, *descendants(running.process.pid)]
        yield SimpleNamespace(url=running.url, key=made["key"], pids=pids, engine=live.ready()["port"], sshd=sshd)


@contextmanager
def router(engine):
    port = free_port()
    args = [
        "--worker-urls",
        f"http://127.0.0.1:{engine}",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--log-level",
        "error",
    ]
    args += ["--policy", "round_robin", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command = [pip_program("vllm-router", "vllm-router"), *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peer = SimpleNamespace(url=f"http://127.0.0.1:{port}", key="none", pids=[process.pid])

        def answers():
            with suppress(OSError, ValueError):
                return post(peer, talk("hello"), **{"Content-Type": "application/json"})[0] == 200

        try:
            eventually(answers, 60)
            yield peer
        finally:
            process.kill()


def _is_engine(pid):
    return b"stub.py" in Path(f"/proc/{pid}/cmdline").read_bytes()


def cost(folder):
    cases = {
        "1 kB": (talk(prompt(1000)), 6400, CLIENTS, 1),
        "200 kB": (talk(prompt(200_000)), 1280, CLIENTS, 1),
        "token": (talk("hello", stream=True, max_tokens=EVENTS), STREAMS, STREAMS, EVENTS),
    }
    with (
        gateway(folder / "direct", False) as direct,
        gateway(folder / "ssh", True) as tunnel,
        router(direct.engine) as peer,
    ):
        proxies = {"vllm-router": peer, "direct": direct, "tunnel": tunnel}
        node_side = [pid for pid in descendants(tunnel.sshd.process.pid) if not _is_engine(pid)]
        for case, (body, requests, clients, each) in cases.items():
            found = {name: [] for name in (*proxies, "its node")}
            for _ in range(ROUNDS + 1):
                for name, proxy in proxies.items():
                    counted = {name: proxy.pids} | ({"its node": node_side} if proxy is tunnel else {})
                    before = {name: cpu_seconds(*pids) for name, pids in counted.items()}
                    uvloop.run(load(proxy, body, requests, clients))
                    for key, pids in counted.items():
                        found[key].append((cpu_seconds(*pids) - before[key]) / (requests * each) * 1e6)
            medians = {name: statistics.median(times[1:]) for name, times in found.items()}
            print(
                case,
                *(f"{name} {us:.0f} µs ({us / medians['vllm-router']:.2f})" for name, us in medians.items()),
                sep=" | ",
            )


async def flood(proxy, seconds):
    """Tokens a second. The clients only count bytes, to leave the cores to the gateway."""
    received, writers = 0, []

    async def read(reader):
        nonlocal received
        while data := await reader.read(2**20):
            received += len(data)

    for _ in range(CLIENTS):  # one after another, since a worker that is busy then accepts fewer
        request, reader, writer = await send(proxy, talk("flood", stream=True, max_tokens=10**9))
        writer.write(request)
        assert b" 200 " in await reader.readline()
        writers.append((writer, asyncio.create_task(read(reader))))
    before = received
    await asyncio.sleep(seconds)
    for writer, task in writers:
        task.cancel(), writer.transport.abort()
    return (received - before) / len(chunk(EVENT)) / seconds


def workers(folder):
    with ExitStack() as stack:
        counts = [number for number in (1, 2, 4, 8, 16) if number <= os.cpu_count()]
        proxies = {number: stack.enter_context(gateway(folder / str(number), False, number)) for number in counts}
        rounds = [{number: uvloop.run(flood(proxy, 3)) for number, proxy in proxies.items()} for _ in range(ROUNDS)]
    rates = {number: statistics.median(found[number] for found in rounds) for number in counts}
    print(
        *(f"{number}: {rate:,.0f} tokens a second ({rate / rates[1]:.2f})" for number, rate in rates.items()), sep=" | "
    )


def resident_mb(proxy):
    return (
        sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in proxy.pids) * resource.getpagesize() / 1e6
    )


async def hold(proxy, body, number, seconds):
    writers = []
    for _ in range(number):
        request, reader, writer = await send(proxy, body)
        writer.write(request)
        assert b" 200 " in await reader.readline()
        writer.transport.pause_reading()
        writers.append(writer)
    sizes = []
    for _ in range(2):
        await asyncio.sleep(seconds)
        sizes.append(f"{resident_mb(proxy):.0f} MB")
    for writer in writers:
        writer.transport.abort()
    return " and ".join(sizes)


def memory(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name in "direct", "tunnel":
        with gateway(folder / name, name == "tunnel") as proxy:
            print(f"{name}: idle {resident_mb(proxy):.0f} MB")
            stalled = uvloop.run(hold(proxy, talk("flood", stream=True, max_tokens=10**6), 1, 10))
            print(f"{name}: a reader that has stalled on an endless stream, after 10 and 20 s: {stalled}")
            sizes = uvloop.run(hold(proxy, talk(prompt(1000), stream=True, max_tokens=10**6), 1000, 5))
            print(f"{name}: 1,000 open streams, after 5 and 10 s: {sizes}")


def affinity(folder):
    """Seven conversations of five turns, which take turns in a seeded order. Engines start anew for each case."""
    for on in True, False:
        (folder / str(on)).mkdir()
        with Live(folder / str(on)) as live, Sshd(folder / str(on) / "sshd") as sshd:
            live.cluster |= {"engines": {}, "env": DOWNLOAD_ENV}
            live.cluster["gateway"]["affinity"] = on
            live.node(via=sshd, workdir=str(PEERS / "workdir"))
            live.model(replicas=2, source="hf://HuggingFaceTB/SmolLM2-135M-Instruct", context_length=8192).apply()
            running, rng, conversations = live.gateway(), random.Random(0), [[] for _ in range(7)]
            for _ in range(5):
                for messages in rng.sample(conversations, len(conversations)):
                    messages.append({"role": "user", "content": " ".join(str(rng.randrange(1000)) for _ in range(40))})
                    answer = post(running, {"model": "m", "messages": messages, "max_tokens": 16, "temperature": 0})[1]
                    messages.append(answer["choices"][0]["message"])
            cached, whole = (metric(running, "tokens_total", kind=kind) for kind in ("cached", "prompt"))
            name = "affinity" if on else "round robin"
            print(f"{name}: {cached:.0f} of {whole:.0f} prompt tokens cached, {cached / whole:.0%}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cost", "workers", "memory", "affinity"):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LLMGW_STATE_DIR"] = scratch
            globals()[name](Path(scratch))
