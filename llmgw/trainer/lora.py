"""Trains one LoRA adapter, alone or as one of torchrun's processes.

Every process goes through the same batches in the same order, and takes its part of each. So a checkpoint needs only
the step, the adapter and the optimizer, and a resumed run gives the same result as an uninterrupted one.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers

from llmgw.protocol.errors import Refusal
from llmgw.trainer import data
from llmgw.trainer.data import IGNORED, Sequence, Tokenized
from llmgw.trainer.examples import Reader

SUSPENDED = 75
# How many tokens of padding cost as much as one more pass through the model.
_PASS_IN_TOKENS = {"cpu": 32, "cuda": 1024}


def report(**fields: object) -> None:
    with open(os.environ["LLMGW_PROGRESS_FILE"], "a") as file:
        file.write(json.dumps(fields) + "\n")


def rate_factor(lora: dict[str, Any], number: int, steps: int) -> float:
    """The part of the learning rate that the step with this number gets. The first is number 0."""
    warmup = math.ceil(lora["warmup"] * steps if lora["warmup"] < 1 else lora["warmup"])
    if number < warmup:
        return float((number + 1) / warmup)
    done: float = (number - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[lora["schedule"]]


class Trainer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.lora, self.base = settings, settings["lora"], os.environ["LLMGW_BASE_DIR"]
        self.rank, self.world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.checkpoint = Path(os.environ["LLMGW_CHECKPOINT_DIR"], "state.pt")
        self.device, self.dtype = self._device()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.base)
        self.examples = self._load(settings["pairs"], "LLMGW_DATA", "training examples")
        self.held_out = self._load(settings["held_out"], "LLMGW_GATE_DATA", "held-out examples")
        if self.rank == 0:
            tokens = sum(len(each.tokens) for example in self.examples for each in example)
            examples, trained = len(self.examples), _trained(self.examples)
            report(examples=examples, tokens=tokens, trained_tokens=trained)
            print(f"{examples} examples with {tokens} tokens, of which {trained} are trained on", flush=True)
        if self.world > 1:
            dist.init_process_group("nccl" if settings["cuda"] else "gloo")
        self.model = self._model()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=self.lora["learning_rate"], weight_decay=0)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.losses: list[float] = []
        self.saved_at = time.monotonic()

    def _load(self, prepared: str | None, variable: str, what: str) -> list[Tokenized]:
        reading = self.settings["reading"]
        if prepared:
            examples = data.prepared(prepared)
        elif variable in os.environ:
            examples = data.on_this_node(os.environ[variable], Reader(reading["columns"], reading["ignore_fields"]))
        else:
            return []
        config = transformers.AutoConfig.from_pretrained(self.base).get_text_config()
        limit = min(filter(None, (self.lora["max_length"], getattr(config, "max_position_embeddings", 0))), default=0)
        return data.load(self.tokenizer, examples, what, limit, reading["skip_invalid"])

    def _device(self) -> tuple[Any, Any]:
        if not self.settings["cuda"]:
            return torch.device("cpu"), torch.float32
        if not torch.cuda.is_available():
            raise Refusal(f"the torch of {sys.executable} cannot use this node's GPUs")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if budget := self.settings["budget_mib"]:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, budget * 2**20 / total), device)
        return device, torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16

    def _model(self) -> Any:
        options: dict[str, Any] = {"dtype": self.dtype, "device_map": {"": self.device}}
        if self.lora["quantize"]:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=self.dtype,
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(self.base, **options)
        if self.settings["cuda"] and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(self.lora["seed"])
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora["rank"],
            lora_alpha=self.lora["alpha"],
            lora_dropout=self.lora["dropout"],
            target_modules=self.lora["target_modules"] or "all-linear",
        )
        return peft.get_peft_model(model, config)

    def _batches(self) -> list[list[Tokenized]]:
        size = self.lora["batch_size"] * self.lora["gradient_accumulation"] * self.world
        shuffler, batches = random.Random(self.lora["seed"]), []
        for _ in range(self.lora["epochs"]):
            order = shuffler.sample(self.examples, len(self.examples))
            batches += [order[at : at + size] for at in range(0, len(order), size)]
        return batches

    def _passes(self, examples: list[Tokenized]) -> Iterator[list[Sequence]]:
        """At most `batch_size` sequences at a time, of similar length, so that little is spent on padding."""
        group: list[Sequence] = []
        for each in sorted((each for example in examples for each in example), key=lambda each: -len(each.tokens)):
            padding = len(group[0].tokens) - len(each.tokens) if group else 0
            if len(group) == self.lora["batch_size"] or padding > _PASS_IN_TOKENS[self.device.type]:
                yield group
                group = []
            group.append(each)
        yield from filter(None, [group])

    def _loss(self, group: list[Sequence], total_trained: int) -> Any:
        """This group's part of the mean over `total_trained` tokens."""
        width = max(len(tokens) for tokens, _ in group)

        def padded(rows: Any, filler: int) -> Any:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=self.device)

        tokens, labels = zip(*group, strict=True)
        mask = padded(([1] * len(row) for row in tokens), 0)
        inputs = {"input_ids": padded(tokens, 0), "attention_mask": mask, "labels": padded(labels, IGNORED)}
        return self.model(**inputs, use_cache=False).loss * (_trained([group]) / total_trained)

    def _step(self, number: int, batch: list[Tokenized]) -> tuple[float, bool]:
        """The loss, and whether any process was asked to stop."""
        torch.manual_seed(self.lora["seed"] + 1 + number * self.world + self.rank)
        status = torch.tensor([0.0, os.path.exists(self.settings["stop_file"])], device=self.device)
        total_trained = _trained(batch)
        for group in self._passes(batch[self.rank :: self.world]):
            loss = self._loss(group, total_trained)
            self.scaler.scale(loss).backward()
            status[0] += loss.detach()
        if self.world > 1:
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights]
            flat = torch.cat([*(part.flatten() for part in parts), status])
            dist.all_reduce(flat)
            *sums, status = flat.split([*(part.numel() for part in parts), 2])
            for weight, total in zip(self.weights, sums, strict=True):
                weight.grad = total.view_as(weight)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return status[0].item(), bool(status[1].item())

    def train(self) -> bool:
        """Says whether it got to the end."""
        batches = self._batches()
        self._resume(len(batches))
        self.model.train()
        for number in range(len(self.losses), len(batches)):
            factor = rate_factor(self.lora, number, len(batches))
            self.optimizer.param_groups[0]["lr"] = self.lora["learning_rate"] * factor
            loss, stopping = self._step(number, batches[number])
            if not math.isfinite(loss):
                raise Refusal(f"the loss is {loss} at step {number + 1}; try a lower learning_rate")
            self.losses.append(loss)
            peak = torch.cuda.max_memory_reserved() // 2**20 if self.settings["cuda"] else None
            if self.rank == 0:
                report(step=number + 1, steps=len(batches), loss=loss, peak_mib=peak)
                print(f"step {number + 1} of {len(batches)}: loss {loss:.4f}", flush=True)
            if stopping:
                self._suspend()
                return False
            if self.rank == 0 and self._is_checkpoint_due() and number + 1 < len(batches):
                self._save_checkpoint()
                report(checkpoint=number + 1)
        return True

    def _is_checkpoint_due(self) -> bool:
        steps, seconds = self.settings["checkpoint_steps"], self.settings["checkpoint_seconds"]
        return bool(
            (steps and not len(self.losses) % steps) or (seconds and time.monotonic() > self.saved_at + seconds)
        )

    def _save_checkpoint(self) -> None:
        """It is written outside its folder, which the supervisor may be copying."""
        state = {"losses": self.losses, "weights": [weight.detach() for weight in self.weights]}
        state |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        torch.save(state, ".state.new")
        os.replace(".state.new", self.checkpoint)
        self.saved_at = time.monotonic()

    def _suspend(self) -> None:
        if self.rank == 0:
            self._save_checkpoint()
            print(f"suspended after step {len(self.losses)}", flush=True)
        if self.world > 1:
            dist.barrier()  # torchrun ends every process once one has ended

    def _resume(self, steps: int) -> None:
        if not self.checkpoint.exists():
            return
        state = torch.load(self.checkpoint, map_location="cpu")
        with torch.no_grad():
            for weight, saved in zip(self.weights, state["weights"], strict=True):
                weight.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.losses = state["losses"]
        if self.rank == 0:
            for number, loss in enumerate(self.losses, 1):
                report(step=number, steps=steps, loss=loss)
        print(f"resumed after step {len(self.losses)}", flush=True)

    def evaluate(self) -> None:
        self.model.eval()
        total_trained = _trained(self.held_out)
        with torch.no_grad():
            loss = sum(self._loss(group, total_trained).item() for group in self._passes(self.held_out))
        report(held_out_loss=loss)
        print(f"held-out loss {loss:.4f}", flush=True)

    def save(self) -> None:
        """Saves the adapter, with the chat template that it was trained with and the base's config for converters."""
        output = Path(os.environ["LLMGW_OUTPUT_DIR"])
        self.model.save_pretrained(output, save_embedding_layers=False)
        (output / "README.md").unlink(missing_ok=True)  # peft's empty model card, which has this node's path in it
        config = json.loads((output / "adapter_config.json").read_text())
        config["base_model_name_or_path"] = self.settings["base_name"]
        config["revision"] = os.environ["LLMGW_BASE_REVISION"] or None
        (output / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        if self.tokenizer.chat_template:
            (output / "chat_template.jinja").write_text(self.tokenizer.get_chat_template())
        (output / "base").mkdir()
        shutil.copyfile(Path(self.base, "config.json"), output / "base/config.json")
        if converter := os.environ.get("LLMGW_CONVERTER"):
            paths = [str(output), "--base", f"{output}/base", "--outfile", f"{output}/adapter.gguf"]
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            done = subprocess.run([sys.executable, converter, *paths], env=env, capture_output=True, check=False)
            if done.returncode:  # shown only on failure, since its line for every tensor would bury the training log
                sys.stderr.buffer.write(done.stderr)
                raise Refusal("the adapter cannot be converted to GGUF; see `llmgw train logs`")


def _trained(examples: list[Tokenized]) -> int:
    return sum(each.trained for example in examples for each in example)


def main(settings: dict[str, Any]) -> int:
    try:
        trainer = Trainer(settings)
        if not trainer.train():
            return SUSPENDED
        if trainer.world > 1:
            dist.destroy_process_group()
        if trainer.rank == 0:
            if trainer.held_out:
                trainer.evaluate()
            trainer.save()
        report(done=True)
    except (Refusal, torch.OutOfMemoryError) as error:
        advice = "it ran out of GPU memory; raise gpu_memory_mib, lower batch_size, or set quantize: 4bit"
        report(error=str(error) if isinstance(error, Refusal) else advice)
        print(error, file=sys.stderr)
        return 1
    except Exception as error:
        report(error=f"{type(error).__name__}: {error}")
        raise
    return 0
