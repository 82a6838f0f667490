"""Trains one LoRA adapter, alone or as one of torchrun's processes. Its argument is its settings, as JSON.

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
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers

IGNORED = -100
SUSPENDED = 75
Example = tuple[list[int], list[int]]  # tokens, and the labels of those that are answers


class Failure(Exception):
    pass


def report(**fields: object) -> None:
    with open(os.environ["LLMGW_PROGRESS_FILE"], "a") as file:
        file.write(json.dumps(fields) + "\n")


def tokenized(tokenizer: Any, messages: list[dict[str, str]]) -> Example:
    """Tokenizes each prompt separately from its answer, as happens at inference."""

    def text(upto: int, prompting: bool = False) -> str:
        return str(tokenizer.apply_chat_template(messages[:upto], tokenize=False, add_generation_prompt=prompting))

    whole, edges = text(len(messages)), [0]
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        # A template may format an earlier answer differently from the last. Such an answer is only context.
        if whole.startswith(answered := text(at + 1)):
            prompt = os.path.commonprefix([text(at, prompting=True), answered])  # noqa: RUF071 - these are no paths
            edges += [max(edges[-1], len(prompt)), len(answered)]
    tokens: list[int] = []
    labels: list[int] = []
    for number in range(len(edges) - 1):
        part = tokenizer(whole[edges[number] : edges[number + 1]], add_special_tokens=False)["input_ids"]
        tokens += part
        labels += part if number % 2 else [IGNORED] * len(part)
    return tokens, labels


def read_examples(tokenizer: Any, path: str, what: str, limit: int | None) -> list[Example]:
    found, too_long = [], []
    with open(path) as file:
        for example in map(json.loads, file):
            try:
                found.append(tokenized(tokenizer, example["messages"]))
            except Exception as error:  # a template may raise any exception
                raise Failure(
                    f"the model's chat template refuses line {example['line']} of the {what}: {error}"
                ) from None
            if limit and len(found[-1][0]) > limit:
                too_long.append(f"line {example['line']} has {len(found[-1][0])}")
    if too_long:
        raise Failure(
            f"{len(too_long)} of the {what} are longer than {limit} tokens, and none is cut: {', '.join(too_long[:10])}"
        )
    return found


class Trainer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.lora, self.base = settings, settings["lora"], os.environ["LLMGW_BASE_DIR"]
        self.rank, self.world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.checkpoint = Path(os.environ["LLMGW_CHECKPOINT_DIR"], "state.pt")
        self.device, self.dtype = self._device()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.base)
        if not self.tokenizer.chat_template:
            raise Failure("the base has no chat template, so the adapter could not be prompted as it was trained")
        config = transformers.AutoConfig.from_pretrained(self.base).get_text_config()
        limit = min(filter(None, (self.lora["max_length"], getattr(config, "max_position_embeddings", 0))), default=0)
        self.examples = read_examples(self.tokenizer, settings["pairs"], "training examples", limit)
        self.held_out = settings["held_out"] and read_examples(
            self.tokenizer, settings["held_out"], "held-out examples", limit
        )
        if self.world > 1:
            dist.init_process_group("nccl" if settings["cuda"] else "gloo")
        self.model = self._model()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=self.lora["learning_rate"], weight_decay=0)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.losses: list[float] = []

    def _device(self) -> tuple[Any, Any]:
        if not self.settings["cuda"]:
            return torch.device("cpu"), torch.float32
        if not torch.cuda.is_available():
            raise Failure(f"the torch of {sys.executable} cannot use this node's GPUs")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if budget := self.settings["budget_mib"]:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, budget * 2**20 / total), device)
        return device, torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16

    def _model(self) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.base, dtype=self.dtype).to(self.device)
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

    def _batches(self) -> list[list[Example]]:
        size, shuffler, batches = self.lora["batch_size"] * self.world, random.Random(self.lora["seed"]), []
        for _ in range(self.lora["epochs"]):
            order = shuffler.sample(self.examples, len(self.examples))
            batches += [order[at : at + size] for at in range(0, len(order), size)]
        return batches

    def _loss(self, batch: list[Example], total_answers: int) -> Any:
        """This batch's part of the mean over `total_answers` answer tokens."""
        width = max(len(tokens) for tokens, _ in batch)

        def padded(rows: Any, filler: int) -> Any:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=self.device)

        tokens, labels = zip(*batch, strict=True)
        mask = padded(([1] * len(row) for row in tokens), 0)
        inputs = {"input_ids": padded(tokens, 0), "attention_mask": mask, "labels": padded(labels, IGNORED)}
        return self.model(**inputs, use_cache=False).loss * (_answer_tokens(batch) / total_answers)

    def _step(self, number: int, batch: list[Example]) -> tuple[float, bool]:
        """The loss, and whether any process was asked to stop."""
        torch.manual_seed(self.lora["seed"] + 1 + number * self.world + self.rank)
        status = torch.tensor([0.0, os.path.exists(self.settings["stop_file"])], device=self.device)
        if own := batch[self.rank :: self.world]:
            loss = self._loss(own, _answer_tokens(batch))
            self.scaler.scale(loss).backward()
            status[0] = loss.detach()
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
            loss, stopping = self._step(number, batches[number])
            if not math.isfinite(loss):
                raise Failure(f"the loss is {loss} at step {number + 1}; try a lower learning_rate")
            self.losses.append(loss)
            peak = torch.cuda.max_memory_reserved() // 2**20 if self.settings["cuda"] else None
            if self.rank == 0:
                report(step=number + 1, steps=len(batches), loss=loss, peak_mib=peak)
                print(f"step {number + 1} of {len(batches)}: loss {loss:.4f}", flush=True)
            if stopping:
                self._suspend()
                return False
        return True

    def _suspend(self) -> None:
        if self.rank == 0:
            state = {"losses": self.losses, "weights": [weight.detach() for weight in self.weights]}
            state |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
            torch.save(state, self.checkpoint.with_suffix(".new"))
            self.checkpoint.with_suffix(".new").replace(self.checkpoint)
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
        size, answers = self.lora["batch_size"], _answer_tokens(self.held_out)
        with torch.no_grad():
            parts = (self.held_out[at : at + size] for at in range(0, len(self.held_out), size))
            loss = sum(self._loss(part, answers).item() for part in parts)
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
        (output / "chat_template.jinja").write_text(self.tokenizer.get_chat_template())
        (output / "base").mkdir()
        shutil.copyfile(Path(self.base, "config.json"), output / "base/config.json")
        if converter := os.environ.get("LLMGW_CONVERTER"):
            paths = [str(output), "--base", f"{output}/base", "--outfile", f"{output}/adapter.gguf"]
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            done = subprocess.run([sys.executable, converter, *paths], env=env, capture_output=True, check=False)
            if done.returncode:  # shown only on failure, since its line for every tensor would bury the training log
                sys.stderr.buffer.write(done.stderr)
                raise Failure("the adapter cannot be converted to GGUF; see `llmgw train logs`")


def _answer_tokens(batch: list[Example]) -> int:
    return sum(label != IGNORED for _, labels in batch for label in labels[1:])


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
    except (Failure, torch.OutOfMemoryError) as error:
        advice = "it ran out of GPU memory; raise gpu_memory_mib, or lower batch_size"
        report(error=str(error) if isinstance(error, Failure) else advice)
        print(error, file=sys.stderr)
        return 1
    except Exception as error:
        report(error=f"{type(error).__name__}: {error}")
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
