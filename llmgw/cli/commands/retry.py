import time
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import show
from llmgw.control.apply import require_a_node
from llmgw.control.record import Record
from llmgw.control.talk import find_model

EXAMPLE = "llmgw retry llama"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="its name or an alias")
    options.add_source(parser)


def run(args: Namespace) -> None:
    desired = options.read_config(args)
    model = find_model(desired, args.model)
    with live.connected(desired) as fleet:
        require_a_node(fleet)
        record = Record(fleet)
        record.read()
        record.put(f"retry/{model.name}", round(time.time(), 3))
        record.write_request()
    show([[f"The failures of {model.name} so far no longer count. The next apply tries it again."]])
