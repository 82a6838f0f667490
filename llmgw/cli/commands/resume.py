from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import show

EXAMPLE = "llmgw resume"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)


def run(args: Namespace) -> None:
    with live.open_cluster_state(args) as (_, _, cluster_state):
        paused = cluster_state.get("pause")
        cluster_state.withdraw("pause")
    show([["Resumed: the controller reconciles with git again." if paused else "The controller was not paused."]])
