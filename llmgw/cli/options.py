"""The flags that commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from llmgw.cli.render.output import show_error
from llmgw.config.entry import seconds
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import host_and_port
from llmgw.model.snapshot import ClusterState
from llmgw.source.origin import Origin


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-C", dest="source", metavar="SOURCE", help="a folder as it is on disk, or a git URL (default: .)"
    )
    parser.add_argument("--ref", help="the branch, tag or commit (default: the remote's default branch)")
    parser.add_argument("--path", default="", help="the config's folder inside the repo")
    parser.add_argument("--signers", metavar="FILE", help="take only commits signed by a key in this file")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def add_log_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until the processes end")
    parser.add_argument(
        "-n", "--lines", type=whole_number, default=100, help="how many lines of each log (default: 100)"
    )


def origin(args: Namespace) -> Origin:
    return Origin(args.source or ".", args.ref, args.path, args.signers)


def read_config(args: Namespace, *, catalog: bool = True) -> Desired:
    return origin(args).read(git_cache(), catalog=catalog)


def read_config_or_cached(args: Namespace, *, catalog: bool = True) -> Desired:
    """For commands that only need to reach the nodes. If git is down or its tip is invalid, uses an earlier commit."""
    return read_config_and_error(args, catalog=catalog)[0]


def read_config_and_error(args: Namespace, *, catalog: bool = True) -> tuple[Desired, LlmgwError | None]:
    """Like `read_config_or_cached`, and also says why the config is not the newest."""
    source = origin(args)
    try:
        return source.read(git_cache(), catalog=catalog, urgent=True), None
    except LlmgwError as error:
        earlier = source.last_good(git_cache())
        nearest = earlier or source.nearest_cluster(git_cache())
        if catalog and nearest and nearest.commit and not earlier:
            nearest = source.read_cached(git_cache(), nearest.commit.sha)
        if not nearest or not nearest.commit:
            raise
        show_error(f"{error.printed()}\nusing the earlier commit {nearest.commit.sha[:7]}")
        return nearest, error


def read_target_config(args: Namespace, cluster_state: ClusterState) -> Desired:
    """The fleet's target revision if this controller has it, so that no unapplied commit slips in."""
    cached = cluster_state.attempted and origin(args).read_cached(git_cache(), cluster_state.attempted.revision)
    return cached or read_config_or_cached(args)


def git_cache() -> Path:
    from llmgw.store.paths import state_dir  # a dry run does without the state directory

    return state_dir() / "git"


def duration(text: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+|\d+(\.\d+)?", text):
        raise ArgumentTypeError(f'"{text}" is not a duration such as 30s, 5m or 2h')
    value = seconds(text) if text[-1].isalpha() else float(text)
    if not 0 < value < 1e9:
        raise ArgumentTypeError(f'"{text}" is out of range')
    return value


def address(text: str) -> tuple[str, int]:
    if not (found := host_and_port(text)):
        raise ArgumentTypeError(f'"{text}" is not HOST:PORT')
    return found


def whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise ArgumentTypeError(f'"{text}" is not a whole number')
    return int(text)


def write_file(path: Path, data: str | bytes) -> None:
    try:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    except OSError as error:
        raise LlmgwError(f"{path} cannot be written: {error.strerror}") from None
