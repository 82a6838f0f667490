import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from llmgw.cli import options
from llmgw.cli.render.output import note, show, warn
from llmgw.config.files import Files
from llmgw.config.load import load
from llmgw.config.lock import read_lock
from llmgw.config.problems import ConfigError, Problem
from llmgw.control.engine_client import find_model
from llmgw.control.pins import relock
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.lock import LOCK_FILE, Lock
from llmgw.model.text import count

EXAMPLE = "llmgw lock --update llama"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument(
        "--update",
        metavar="MODEL",
        nargs="*",
        help="move these models' or jobs' pins to the newest; with none named, every pin",
    )


def _named(desired: Desired, name: str) -> str:
    return name if name in desired.job_named and name not in desired.model_named else find_model(desired, name).name


def run(args: Namespace) -> None:
    origin = options.origin(args)
    if origin.is_git:
        raise LlmgwError(f"lock writes {LOCK_FILE}, so -C must be a folder, with no --ref: clone the repo first")
    root, repo = origin.folders()
    desired = load(root, repo, lock=False)
    problems: list[Problem] = []
    old = read_lock(Files(root, repo), problems)
    if problems and args.update != []:
        raise ConfigError(problems)
    update = None if args.update is None else [_named(desired, name) for name in args.update]
    lock = relock(desired, old or Lock(), update, lambda pinned: note(f"  {pinned}"))
    text = json.dumps(encode(lock), indent=2) + "\n"
    if lock != old:
        options.write_file(Path(Files(root, repo).path(LOCK_FILE)), text)
    if args.json:
        sys.stdout.write(text)
    else:
        images = f", {count(len(lock.images), 'image')}" if lock.images else ""
        tools = "".join(f", {title}" for title in lock.slurm)
        sources = count(len(lock.sources) + len(lock.datasets), "source")
        pins = f"{sources}{images}{tools} and {count(len(lock.engines), 'engine')}"
        show([[f"{LOCK_FILE} pins {pins}; ", "it is unchanged." if lock == old else "commit it."]])
    locked = load(root, repo)  # raises if some "auto" still cannot be worked out
    warn(locked.warnings)
    if blocked := sum(bool(profile.fatal_conflict) for model in locked.models for profile in model.profiles):
        raise LlmgwError(f"{count(blocked, 'profile')} cannot start with these weights")
