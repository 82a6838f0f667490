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
from llmgw.config.training_data import read_examples
from llmgw.model.training import Reading
from tests.support import tiny
from tests.support.live import Live
from tests.support.tools import DOWNLOAD_ENV, ROOT, descendants, eventually

TRAINING, HELD_OUT, BATCH, RATE, SEEDS = 48, 24, 4, 1e-3, (0, 1, 2)
BASE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
WORKDIR, TRL = PEERS / "workdir", ROOT / "examples/trl"
# TRL averages its own held-out loss over batches, and llmgw over tokens. So one script judges both adapters.
JUDGE = """
import json, sys, peft, torch, transformers
base, adapter, talks = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
model, total, count = peft.PeftModel.from_pretrained(model, adapter).eval(), 0, 0
for talk in json.load(open(talks)):
    asked = len(tokenizer.apply_chat_template(talk[:-1], add_generation_prompt=True)["input_ids"])
    tokens = torch.tensor(tokenizer.apply_chat_template(talk)["input_ids"])
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, asked - 1 : -1]
    total += torch.nn.functional.cross_entropy(logits, tokens[asked:], reduction="sum").item()
    count += len(logits)
print(total / count)
"""


def ours(live, seed):
    return {"lora": {"epochs": 1, "batch_size": BATCH, "learning_rate": RATE, "seed": seed}}


def trl(live, seed):
    """Gradient checkpointing is TRL's default, and would only cost it time on a CPU."""
    live.runtimes["trl"] = yaml.safe_load((TRL / "runtimes/trl.yaml").read_text())
    live.files["scripts/sft.py"] = (TRL / "scripts/sft.py").read_bytes()
    args = f"--num_train_epochs 1 --per_device_train_batch_size {BATCH}"
    args += f" --learning_rate {RATE} --lr_scheduler_type constant --seed {seed} --max_length 8192"
    return {"runtime": "trl", "args": f"{args} --use_cpu --bf16 false --gradient_checkpointing false".split()}


def measure(trainer, rows, seed, folder):
    """The held-out loss, and the CPU seconds of the trainer's processes and its supervisor, once it has installed."""
    with Live(folder) as live:
        live.cluster |= {"engines": {}, "env": DOWNLOAD_ENV | {"OMP_NUM_THREADS": "1"}}
        live.node(workdir=str(WORKDIR)).model(replicas=0, source=BASE)
        live.profile("m")["engine"] = "vllm"  # which needs no conversion of the adapter
        live.files["train.json"] = json.dumps(rows[:TRAINING])
        live.job(model="m", base=BASE, data="train.json", **trainer(live, seed)).apply()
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
        live.run("train", "download", "j", "--out", folder / "adapter")
    held_out = read_examples("held-out.json", json.dumps(rows[TRAINING:]).encode(), Reading()).found
    (folder / "talks.json").write_text(json.dumps([example["messages"] for _, example in held_out]))
    [base] = WORKDIR.glob("weights/HuggingFaceTB-*")
    return float(tiny.python(WORKDIR, JUDGE, base, folder / "adapter", folder / "talks.json")), latest - before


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
