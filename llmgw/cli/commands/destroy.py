from argparse import ArgumentParser, Namespace

from llmgw.cli import operator, options
from llmgw.control.apply import Apply

EXAMPLE = "llmgw destroy --auto-approve"


def configure(parser: ArgumentParser) -> None:
    operator.add_flags(parser)


def run(args: Namespace) -> None:
    desired = options.read_config(args, catalog=False)
    console = operator.Console(desired, args)
    console.carry_out(Apply(desired, console, destroy=True, timeout=args.timeout))
