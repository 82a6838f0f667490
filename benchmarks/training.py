"""The built-in trainer's CPU time per step, beside a plain peft loop: `python -m benchmarks.training`."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import PEERS, cpu_seconds
from tests.support import tiny
from tests.support.live import Live
from tests.support.tools import DOWNLOAD_ENV, ROOT, descendants, eventually

STEPS, WARM, ROUNDS = 14, 3, 3
DATA = ROOT / "examples/facts/data/facts.jsonl"
WORKDIR = PEERS / "workdir"
PLAIN = f"""
import json, sys, time, peft, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
pairs = [json.loads(line) for line in open("{DATA}")]
talks = [[dict(role="user", content=p["q"]), dict(role="assistant", content=p["a"])] for p in pairs]
batch = tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt")
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
for row, talk in zip(labels, talks):
    row[: len(tokenizer.apply_chat_template(talk[:1], add_generation_prompt=True)["input_ids"])] = -100
optimizer, times = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4), []
model.train()
for _ in range({STEPS}):
    model(**batch, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.process_time())
print((times[-1] - times[{WARM - 1}]) / {STEPS - WARM})
"""


def ours(folder):
    """CPU seconds a step, of the trainer and its supervisor, measured from outside."""
    with Live(folder) as live:
        live.cluster |= {"engines": {}, "env": DOWNLOAD_ENV}
        live.node(workdir=str(WORKDIR)).model(replicas=0, source="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
        live.files["pairs.jsonl"] = DATA.read_bytes()
        live.job(lora={"epochs": 1000}).apply()
        [record] = live.records()
        supervisor, times = json.loads((record / "status.json").read_text())["supervisor"][0], []
        for step in WARM, STEPS:
            eventually(lambda: (record / "log").exists() and f"step {step} of" in (record / "log").read_text(), 900)  # noqa: B023
            times.append(cpu_seconds(supervisor, *descendants(supervisor)))
        live.run("destroy", "--auto-approve")
    return (times[1] - times[0]) / (STEPS - WARM)


def main():
    found = {"llmgw": [], "plain peft": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LLMGW_STATE_DIR"] = folder
            found["llmgw"].append(ours(Path(folder)))
        found["plain peft"].append(float(tiny.python(WORKDIR, PLAIN, *WORKDIR.glob("weights/HuggingFaceTB-*"))))
    medians = {name: statistics.median(times) for name, times in found.items()}
    for name, median in medians.items():
        each = ", ".join(f"{seconds:.2f}" for seconds in found[name])
        print(f"{name}: {median:.2f} CPU seconds a step ({each}); ratio {median / medians['plain peft']:.2f}")


if __name__ == "__main__":
    main()
