"""A job's examples as tokens, from the files that the controller prepared or from a dataset on this node."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llmgw.protocol.datasets import example_files
from llmgw.protocol.errors import Refusal
from llmgw.trainer import masks
from llmgw.trainer.examples import Example, Reader
from llmgw.trainer.rows import Bad, read_rows, unpacked

IGNORED = -100
_MOST_NAMED = 10


class Sequence(NamedTuple):
    tokens: list[int]
    labels: list[int]  # the token, or IGNORED where it gets no loss

    @property
    def trained(self) -> int:
        return sum(label != IGNORED for label in self.labels[1:])


Tokenized = list[Sequence]  # one example


def prepared(path: str) -> Iterator[tuple[str, Example | Bad]]:
    with open(path) as file:
        for example in map(json.loads, file):
            yield f"line {example.pop('line')}", example


def on_this_node(path: str, reader: Reader) -> Iterator[tuple[str, Example | Bad]]:
    top = Path(path)
    names = [str(file.relative_to(top)) for file in top.rglob("*") if file.is_file()] if top.is_dir() else None
    for file in [top] if names is None else [top / name for name in example_files(names, path)]:
        try:
            for line, example in reader.examples(read_rows(file.name, unpacked(file.read_bytes()), reader.is_header)):
                yield f"line {line} of {file.name}", example
        except Bad as bad:
            raise Refusal(f"{file.name}{f':{bad.line}' if bad.line else ''}: {bad}") from None
    for note in reader.notes():
        print(f"{top.name}: {note}", flush=True)


def parts_of(tokenizer: Any, example: Example) -> list[masks.Parts]:
    if "messages" in example and not tokenizer.chat_template:
        raise Refusal("the base has no chat template, so the adapter could not be prompted as it was trained")
    begins = "text" in example and tokenizer("x")["input_ids"][0] == tokenizer.bos_token_id
    return masks.sequences(
        example, tokenizer.apply_chat_template, tokenizer.bos_token if begins else "", tokenizer.eos_token or ""
    )


def tokenized(tokenizer: Any, parts: masks.Parts) -> Sequence:
    """Tokenizes each prompt separately from its answer, as happens at inference."""
    found = Sequence([], [])
    for number, part in enumerate(parts):
        tokens = tokenizer(part, add_special_tokens=False)["input_ids"]
        found.tokens.extend(tokens)
        found.labels.extend(tokens if number % 2 else [IGNORED] * len(tokens))
    return found


def load(
    tokenizer: Any, examples: Iterator[tuple[str, Example | Bad]], what: str, limit: int, skip_invalid: bool
) -> list[Tokenized]:
    found: list[Tokenized] = []
    invalid, too_long = [], []
    for where, example in examples:
        try:
            if isinstance(example, Bad):
                raise example
            parts = parts_of(tokenizer, example)
        except Bad as bad:
            invalid.append(f"{where}: {bad}")
            continue
        sequences = [tokenized(tokenizer, each) for each in parts]
        if limit and (longest := max(len(each.tokens) for each in sequences)) > limit:
            too_long.append(f"{where} has {longest}")
            continue
        if not found:
            print(f"{where} of the {what}, with what is trained on in brackets:\n{masks.marked(parts)}", flush=True)
        found.append(sequences)
    faults = [f"{len(invalid)} of the {what} cannot be used: {invalid[0]}"] if invalid else []
    if too_long:
        named = ", ".join(too_long[:_MOST_NAMED])
        faults.append(f"{len(too_long)} of the {what} are longer than {limit} tokens, and none is cut: {named}")
    print(*invalid[1:_MOST_NAMED], *(f"left out: {fault}" for fault in faults if skip_invalid), sep="\n", flush=True)
    if faults and not (skip_invalid and found):
        raise Refusal(faults[0], fix="skip_invalid: true leaves such examples out" if found else "")
    if not found:
        raise Refusal(f"none of the {what} has an answer to train on")
    return found
