from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import show

EXAMPLE = "llmgw resume"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)


def run(args: Namespace) -> None:
    with live.requesting(args) as (_, record):
        paused = record.get("pause")
        record.withdraw("pause")
    show([["Resumed: the loop goes by git again." if paused else "The loop was not paused."]])
