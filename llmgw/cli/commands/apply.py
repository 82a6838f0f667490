from argparse import ArgumentParser, Namespace

from llmgw.cli import operator, options
from llmgw.control.apply import Apply

EXAMPLE = "llmgw apply -C git@example.org:ops/fleet.git --auto-approve"


def configure(parser: ArgumentParser) -> None:
    operator.add_flags(parser)
    parser.add_argument("--wait", action="store_true", help="also sit out drains, and silent nodes until they are lost")


def run(args: Namespace) -> None:
    desired = options.read_config(args)
    console = operator.Console(desired, args)
    console.carry_out(Apply(desired, console, wait=args.wait, timeout=args.timeout))
