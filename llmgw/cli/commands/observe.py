import sys
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, note
from llmgw.model.codec import encode
from llmgw.model.errors import LlmgwError

EXAMPLE = "llmgw observe > snapshot.json"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    options.add_json(parser)


def run(args: Namespace) -> None:
    snapshot, rivals = live.observe(options.read_config_or_cached(args, catalog=False))
    for node in snapshot.nodes:
        if node.error:
            note(f"{node.name} is unreachable: {node.error}", "yellow")
    sys.stdout.write(as_json(encode(snapshot)))

    if rivals:
        raise LlmgwError(rivals)
