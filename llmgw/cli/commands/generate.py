import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, note, show
from llmgw.control.engine_client import find_model, ready_engine
from llmgw.control.workflows import MAX_IMAGE_BYTES, workflow_of
from llmgw.engines.workflows import Attempt, Picture, WorkflowRequest
from llmgw.model.errors import LlmgwError

EXAMPLE = 'llmgw generate sdxl "a lighthouse at dusk" --seed 7 --out images'


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="its name or an alias")
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: the workflow's own")
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument(
        "--image", metavar="FILE", type=Path, action="append", help="a picture to start from; repeatable"
    )
    parser.add_argument(
        "--set", metavar="FIELD=VALUE", type=_setting, action="append", help="such as steps=8; repeatable"
    )
    parser.add_argument("--mask", metavar="FILE", type=Path, help="a mask for that picture")
    parser.add_argument("--seed", type=options.whole_number, help="default: a new one each time")
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path(), help="where to save (default: .)")
    parser.add_argument("--timeout", type=options.duration, default=1800, help="how long to wait (default: 30m)")


def run(args: Namespace) -> None:
    desired = options.read_config_or_cached(args)
    model = find_model(desired, args.model)
    values = {name: value for name in ("prompt", "seed") if (value := getattr(args, name)) is not None}
    try:
        pictures, mask = list(map(_picture, args.image or ())), args.mask and _picture(args.mask)
        request = WorkflowRequest(values | dict(args.set or ()), pictures, mask)
        args.out.mkdir(parents=True, exist_ok=True)
        with live.connected(desired) as fleet:
            engine, workflow = workflow_of(client := ready_engine(fleet, model))
            with closing(engine.run(client, workflow, request, Attempt(args.timeout))) as outputs:
                saved = {str(_save(args.out / each.name, each.content)): each.seed for each in outputs}
    except OSError as error:
        raise LlmgwError(f"{error.filename or args.out}: {error.strerror}") from None
    seed = next(iter(saved.values()))
    if args.json:
        sys.stdout.write(as_json({"format": 1, "model": model.name, "files": list(saved), "seed": seed}))
    else:
        if seed is not None and args.seed is None:
            note(f"The seed was {seed}.")
        show([path] for path in saved)


def _setting(text: str) -> tuple[str, str]:
    name, mark, value = text.partition("=")
    if not mark:
        raise ArgumentTypeError("write FIELD=VALUE")
    return name, value


def _picture(path: Path) -> Picture:
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise LlmgwError(f"{path} is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
    return Picture(path.name, path.read_bytes())


def _save(wanted: Path, content: Iterator[bytes]) -> Path:
    """Picks an unused name, since every replica numbers its files from 1 and so names repeat."""
    names = (wanted.with_stem(f"{wanted.stem}{number}") if number > 1 else wanted for number in count(1))
    path = next(path for path in names if not path.exists())
    with path.open("xb") as file:
        try:
            file.writelines(content)
        except BaseException:
            path.unlink()
            raise
    return path
