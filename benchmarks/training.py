"""The built-in trainer beside TRL's SFTTrainer: `python -m benchmarks.training FILE`.

FILE is a JSON array of examples, in any format that llmgw reads. Both train as jobs, with the same settings.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.measure import PEERS, cpu_seconds
from tests.support.live import Live
from tests.support.tools import DOWNLOAD_ENV, ROOT, descendants, eventually

TRAINING, HELD_OUT, BATCH, RATE, SEEDS = 48, 24, 4, 1e-3, (0, 1, 2)
BASE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
WORKDIR, TRL = PEERS / "workdir", ROOT / "examples/trl"


def ours(live, seed):
    return {"lora": {"epochs": 1, "batch_size": BATCH, "learning_rate": RATE, "seed": seed}}


def trl(live, seed):
    """Gradient checkpointing is TRL's default, and would only cost it time on a CPU."""
    live.runtimes["trl"] = yaml.safe_load((TRL / "runtimes/trl.yaml").read_text())
    live.files["scripts/sft.py"] = (TRL / "scripts/sft.py").read_bytes()
    args = f"--num_train_epochs 1 --per_device_train_batch_size {BATCH} --per_device_eval_batch_size {BATCH}"
    args += f" --learning_rate {RATE} --lr_scheduler_type constant --seed {seed} --max_length 8192"
    return {"runtime": "trl", "args": f"{args} --use_cpu --bf16 false --gradient_checkpointing false".split()}


def measure(trainer, rows, seed, folder):
    """The held-out loss, and the CPU seconds of the trainer's processes and its supervisor, once it has installed."""
    with Live(folder) as live:
        live.cluster |= {"engines": {}, "env": DOWNLOAD_ENV | {"OMP_NUM_THREADS": "1"}}
        live.node(workdir=str(WORKDIR)).model(replicas=0, source=BASE)
        live.profile("m")["engine"] = "vllm"  # which needs no conversion of the adapter
        live.files |= {"train.json": json.dumps(rows[:TRAINING]), "held-out.json": json.dumps(rows[TRAINING:])}
        gate = {"data": "held-out.json", "max_loss": 100}
        live.job(model="m", base=BASE, data="train.json", gate=gate, **trainer(live, seed)).apply()
        [record] = live.records()

        def status():
            return json.loads((record / "status.json").read_text())

        eventually(lambda: status()["state"] != "starting", 1800)
        supervisor = status()["supervisor"][0]
        before = latest = cpu_seconds(supervisor)
        while status()["state"] == "running":
            latest = max(latest, cpu_seconds(supervisor, *descendants(supervisor)))
            time.sleep(0.2)
        live.apply("--wait")
        return live.shown()["held_out_loss"], latest - before


def main(path):
    rows = random.Random(0).sample(json.loads(Path(path).read_text()), TRAINING + HELD_OUT)
    found = {ours: [], trl: []}
    for seed in SEEDS:
        for trainer, results in found.items():
            with tempfile.TemporaryDirectory() as folder:
                os.environ["LLMGW_STATE_DIR"] = folder
                results.append(measure(trainer, rows, seed, Path(folder)))
            print(f"{trainer.__name__}, seed {seed}: held-out loss %.4f, %.0f CPU seconds" % results[-1], flush=True)
    mine, theirs = (statistics.median(seconds for _, seconds in results) for results in found.values())
    print(f"CPU time: {mine / theirs:.2f} of TRL's")


if __name__ == "__main__":
    main(*sys.argv[1:])
