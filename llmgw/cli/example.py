"""`llmgw train example`: one training example as the model will see it."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmgw.cli.render.output import as_json, note, sanitize
from llmgw.control.pins import hub_for
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.source import hub_source
from llmgw.model.training import PAIRS_FILE, Job
from llmgw.protocol.errors import Refusal
from llmgw.trainer import masks
from llmgw.trainer.rows import Bad

_IN_THE_LOG = "`llmgw train logs {}` begins with its first example"


def show_example(desired: Desired, job: Job, args: Namespace) -> None:
    if job.refusal or not job.lora:
        raise LlmgwError(job.refusal or f"{job.name} has a runtime of its own, which decides what the model sees")
    if PAIRS_FILE not in job.files:
        raise LlmgwError(f"the data of {job.name} is read on its node; {_IN_THE_LOG.format(job.name)}")
    examples = map(json.loads, job.files[PAIRS_FILE].splitlines())
    if not (example := next((each for each in examples if args.line in (None, each["line"])), None)):
        raise LlmgwError(f"no example of {job.name} begins on line {args.line}")
    try:
        template, tokens = _template(_reader(desired, job), has_tools="tools" in example)
        found = masks.sequences(example, template, tokens.get("bos_token", ""), tokens.get("eos_token", ""))
    except (Bad, Refusal, TemplateError) as error:
        raise LlmgwError(f"line {example['line']}: {error}") from None
    if args.json:
        parts = [[{"text": text, "trained": bool(at % 2)} for at, text in enumerate(each)] for each in found]
        sys.stdout.write(as_json({"format": 1, "line": example["line"], "sequences": parts}))
    else:
        note(f"Line {example['line']}. The model is trained on what is in {' '.join(masks.MARKS)}.")
        print(*map(sanitize, masks.marked(found).split("\n")), sep="\n")


def _reader(desired: Desired, job: Job) -> Callable[[str], str]:
    """Gives the text of one of the base's files, or nothing if it has no such file."""
    assert job.base
    if source := hub_source(job.base):
        hub = hub_for(desired, job.env, note)
        commit = hub.commit(source.repo, source.revision)
        files = {file.path.removeprefix(f"{source.file}/"): file for file in hub.files(source.repo, commit)}
        return lambda name: hub.read(source.repo, commit, files[name]).decode() if name in files else ""
    if not (folder := Path(job.base).expanduser()).is_dir():
        raise LlmgwError(f"{job.base} is not on this machine; {_IN_THE_LOG.format(job.name)}")
    return lambda name: (folder / name).read_text() if (folder / name).exists() else ""


class _Generation(Extension):
    """Some templates mark their answers with this tag, which changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own name

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _template(read: Callable[[str], str], has_tools: bool) -> tuple[masks.Template, dict[str, str]]:
    """It gets what Transformers gives a template, which need then not be installed here."""
    config = json.loads(read("tokenizer_config.json") or "{}")
    text = read("chat_template.jinja") or config.get("chat_template") or ""
    if isinstance(text, list):
        named = {each["name"]: each["template"] for each in text}
        text = (has_tools and named.get("tool_use")) or named.get("default", "")
    marks = {name: mark for name, mark in config.items() if name.endswith("_token") and isinstance(mark, str | dict)}
    tokens = {name: mark if isinstance(mark, str) else mark["content"] for name, mark in marks.items()}
    return compiled(text, tokens), tokens


def compiled(text: str, tokens: dict[str, str]) -> masks.Template:
    def refuse(message: str) -> None:
        raise TemplateError(message)

    def apply(messages: Any, **options: Any) -> str:
        if not text:
            refuse("the base has none")
        return template.render({**tokens, **options, "messages": messages})

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now(UTC).strftime}
    template = jinja.from_string(text)
    return apply
