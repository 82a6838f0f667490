import sys
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, show
from llmgw.cli.render.status import status_data, status_lines
from llmgw.control.lease import holder_of
from llmgw.control.observe import Observer
from llmgw.planner.plan import plan as make_plan

EXAMPLE = "llmgw status --json"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    options.add_json(parser)


def run(args: Namespace) -> None:
    desired = options.read_config_anyhow(args)
    with live.connected(desired) as fleet:
        snapshot = Observer(fleet).snapshot()
        holder = holder_of(fleet)
    plan = make_plan(desired, snapshot)
    if args.json:
        sys.stdout.write(as_json(status_data(desired, snapshot, plan, holder)))
    else:
        show(status_lines(desired, snapshot, plan, holder))
