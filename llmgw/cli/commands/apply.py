from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from llmgw.cli import options
from llmgw.cli.console import Console, add_apply_flags
from llmgw.control import saved
from llmgw.control.apply import Apply

EXAMPLE = "llmgw apply -C git@example.org:ops/fleet.git --auto-approve"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLANFILE", nargs="?", type=Path, help="carry out what `plan --out` saved")
    add_apply_flags(parser)
    parser.add_argument(
        "--wait", action="store_true", help="also wait for drains, jobs, and unreachable nodes until they are lost"
    )
    parser.add_argument("--allow-mass-stop", action="store_true", help="go ahead even if most models would be down")


def run(args: Namespace) -> None:
    reviewed = saved.read(args.plan) if args.plan else None
    origin = options.origin(args)
    if reviewed and args.source is None:
        origin = replace(reviewed.origin, signers=origin.signers)
    desired = origin.read(options.git_cache())
    console = Console(desired, ask=not (args.auto_approve or reviewed), as_json=args.json)
    apply = Apply(
        desired, console, allow_mass_stop=args.allow_mass_stop, wait=args.wait, timeout=args.timeout, reviewed=reviewed
    )
    console.run_apply(apply)
    origin.remember(options.git_cache(), desired)
