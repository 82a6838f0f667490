"""Trains a LoRA adapter with TRL's SFTTrainer, on each example's last answer. Its arguments are those of SFTConfig."""

import json
import os
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser, TrainerCallback
from trl import SFTConfig, SFTTrainer


def report(**fields):
    with open(os.environ["LLMGW_PROGRESS_FILE"], "a") as file:
        print(json.dumps(fields), file=file)


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs and args.process_index == 0:
            report(step=state.global_step, steps=state.max_steps, loss=logs["loss"])


def examples(name):
    """llmgw has turned the job's data into chat messages, whatever its format was."""
    rows = Dataset.from_json(name, cache_dir="cache")
    return rows.map(
        lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]},
        remove_columns=rows.column_names,
    )


defaults = ["--output_dir", "trl", "--save_strategy", "no", "--logging_steps", "1", "--report_to", "none"]
[config] = HfArgumentParser(SFTConfig).parse_args_into_dataclasses([*defaults, *sys.argv[1:]])
held_out = examples("held-out.jsonl") if Path("held-out.jsonl").exists() else None
trainer = SFTTrainer(
    os.environ["LLMGW_BASE_DIR"],
    config,
    train_dataset=examples("pairs.jsonl"),
    eval_dataset=held_out,
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
    callbacks=[Progress()],
)
trainer.train()
if held_out:
    report(held_out_loss=trainer.evaluate()["eval_loss"])
if config.process_index == 0:
    trainer.model.save_pretrained(os.environ["LLMGW_OUTPUT_DIR"])
report(done=True)
