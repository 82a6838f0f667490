"""A model's `kind` and `checks`."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from llmgw.config.entry import Entry
from llmgw.engines import WORKFLOW_ENGINES
from llmgw.engines.kinds import OTHER, WORKFLOW_KINDS
from llmgw.model.desired import Check
from llmgw.model.text import did_you_mean
from llmgw.model.training import Job

MAX_CHECK_BYTES = 2**18
_ONLY_WITH = {"body": "path", "max_tokens": "prompt"}
_TAKE_PROMPTS = (None, "chat", "completion", OTHER)


def read_kind(model: Entry) -> str | None:
    kind: str | None = model.get("kind")
    if kind not in (None, OTHER, *WORKFLOW_KINDS) and (engine := _workflow_engine(model)):
        model.refuse("kind", f"{engine} runs no {kind} model", f"its kinds are {', '.join(WORKFLOW_KINDS)} and {OTHER}")
    return kind


def read_checks(model: Entry) -> tuple[Check, ...]:
    return tuple(_check(entry, model) for entry in model.children("checks"))


def _check(entry: Entry, model: Entry) -> Check:
    if ("prompt" in entry) == ("path" in entry):
        entry.refuse((), 'a check has either "prompt" or "path"', "as in {prompt: What is 2 + 2?, contains: 4}")
    elif "prompt" in entry and (model.get("kind") not in _TAKE_PROMPTS or _workflow_engine(model)):
        entry.refuse("prompt", 'a check with "prompt" needs a chat or completion model', 'use "path" and "body"')
    for key, needed in _ONLY_WITH.items():
        if key in entry and needed not in entry:
            entry.refuse(key, f'"{key}" does nothing in a check without "{needed}"')
    if "adapter" in entry and "path" in entry and "body" not in entry:
        entry.refuse("adapter", 'a check without "body" is a GET, which cannot name an adapter')
    if entry.get("body", {}).get("stream") and "json" in entry:
        entry.refuse("json", 'a streamed answer has no "json" fields', 'use "contains", or leave out "stream"')
    for name in entry.get("json", {}):
        if (dotted := re.sub(r"\[(\d+)\]", r".\1", name).lstrip(".")) != name:
            entry.refuse(("json", name), "a dot leads into a list, and not brackets", f'write "{dotted}"')
    if len(json.dumps(entry.data)) > MAX_CHECK_BYTES:
        entry.refuse((), f"this check is larger than the limit of {MAX_CHECK_BYTES // 2**10} KiB", quote=False)
    contains = entry.get("contains", ())
    return replace(Check(**entry.data), contains=(contains,) if isinstance(contains, str) else tuple(contains))


def _workflow_engine(model: Entry) -> str | None:
    return next((each["engine"] for each in model["profiles"] if each["engine"] in WORKFLOW_ENGINES), None)


def refuse_unknown_adapters(models: Iterable[Entry], jobs: Sequence[Job]) -> None:
    """A check for an adapter runs only where that adapter is served, so with a wrong name it would never run."""
    for model in models:
        known = [adapter["name"] for adapter in model.get("adapters", ())]
        known += [job.name for job in jobs if job.model == model["name"]]
        for check in model.children("checks"):
            if "adapter" in check and check["adapter"] not in known:
                message = f'{model["name"]} has no adapter or job named "{check["adapter"]}"'
                check.refuse_reference("adapter", message, did_you_mean(check["adapter"], known))
