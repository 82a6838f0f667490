"""The flags that commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from llmgw.config.entry import seconds
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.source.origin import Origin
from llmgw.store.paths import state_dir


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-C", dest="source", metavar="SOURCE", default=".", help="a folder as it is on disk, or a git URL (default: .)"
    )
    parser.add_argument("--ref", help="the branch, tag or commit (default: the remote's default branch)")
    parser.add_argument("--path", default="", help="the config's folder inside the repo")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def origin(args: Namespace) -> Origin:
    return Origin(args.source, args.ref, args.path)


def read_config(args: Namespace, *, catalog: bool = True) -> Desired:
    return origin(args).read(state_dir() / "git", catalog=catalog)


def duration(text: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+|\d+(\.\d+)?", text):
        raise ArgumentTypeError(f'"{text}" is no duration such as 30s, 5m or 2h')
    value = seconds(text) if text[-1].isalpha() else float(text)
    if not 0 < value < 1e9:
        raise ArgumentTypeError(f'"{text}" is out of range')
    return value


def whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise ArgumentTypeError(f'"{text}" is no whole number')
    return int(text)


def write_file(path: Path, data: str | bytes) -> None:
    try:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    except OSError as error:
        raise LlmgwError(f"{path} cannot be written: {error.strerror}") from None
