"""Downloads: beside one connection and `hf download`, and on eight test hosts beside one. It needs root."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import LLMGW, pip_program
from tests.standins.hub import Hub
from tests.support.lab import Lab
from tests.support.live import Live

MB = 10**6
ROUNDS = 3
SOURCE = "hf://org/model"


def publish(hub, shards, size):
    names = [f"model-{at:05}-of-{shards:05}.safetensors" for at in range(1, shards + 1)]
    files = {name: os.urandom(size // shards) for name in names} | {"config.json": b"{}"}
    return hub.publish("org/model", files), list(files)


def seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def one_node(shards, size=400 * MB, rate=10 * MB):
    hf = pip_program("huggingface_hub", "hf")
    with Hub() as hub, tempfile.TemporaryDirectory() as folder, Live(Path(folder)) as live:
        commit, names = publish(hub, shards, size)
        hub.rate, live.command, out = rate, LLMGW, Path(folder, "out")
        live.node(download_env=hub.env).model(source=SOURCE, engine="vllm")
        env = os.environ | hub.env | {"HF_HOME": str(out), "HF_HUB_DISABLE_TELEMETRY": "1"}
        urls = [f"{hub.url}/org/model/resolve/{commit}/{name}" for name in names]
        curl = ["curl", "--silent", "--fail", "--remote-name-all", "--create-dirs", "--output-dir", out, *urls]
        runs = {
            "llmgw prefetch": lambda: live.run("prefetch"),
            "hf download": lambda: subprocess.check_output([hf, "download", "--quiet", "org/model"], env=env),
            "one connection": lambda: subprocess.run(curl, check=True),
        }
        times = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                hub.sent = 0
                times[name].append(seconds(run))
                assert hub.sent >= size
                for place in out, live.root / "node-a/weights":
                    shutil.rmtree(place, ignore_errors=True)
    medians = {name: statistics.median(found) for name, found in times.items()}
    print(f"{size // MB} MB in {shards} files, at {rate // MB} MB/s for each connection")
    for name, median in medians.items():
        print(f"  {name:15} {median:5.1f} s  {median / medians['llmgw prefetch']:4.1f} times llmgw's", flush=True)


def fleet(nodes, weights, shards, size, rate):
    """Seconds, and how many copies the hub has sent."""
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab, lab.hub() as hub:
        publish(hub, shards, size)
        lab.command = LLMGW
        lab.cluster |= {"download_env": hub.env, "weights": weights}
        lab.cluster["ssh"]["timeout"] = "30s"
        lab.limit("desk", rate)
        for name in (f"n{number}" for number in range(nodes)):
            lab.host(name).limit(name, rate)
        lab.model(source=SOURCE, engine="vllm").run("status")  # which sends the agent
        taken = seconds(lambda: lab.run("prefetch"))
        assert len([*lab.root.glob("node-*/weights/*/.llmgw.json")]) == nodes
        return taken, hub.sent / size


def eight_nodes(shards, size=200 * MB, rate=10 * MB):
    print(f"{size // MB} MB in {shards} files, with every host's link at {rate // MB} MB/s, the hub's too")
    cases = {
        "1 node": (1, {}),
        "8 nodes, peers": (8, {"peers": True}),
        "8 nodes, peers, by the controller": (8, {"peers": True, "fetch": "controller"}),
    }
    found = {name: [fleet(*case, shards, size, rate) for _ in range(ROUNDS)] for name, case in cases.items()}
    medians = {name: statistics.median(taken for taken, _ in runs) for name, runs in found.items()}
    for name, runs in found.items():
        ratio, copies = medians[name] / medians["1 node"], max(copies for _, copies in runs)
        print(f"  {name:34} {medians[name]:5.1f} s  {ratio:4.2f} times one's  {copies:4.2f} copies", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["LLMGW_STATE_DIR"] = state
        for measure in one_node, eight_nodes:
            for files in 1, 8:
                measure(files)
