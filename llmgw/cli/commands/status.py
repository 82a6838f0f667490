import sys
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, show
from llmgw.cli.render.status import status_data, status_lines
from llmgw.control.fleet.lease import holder_of
from llmgw.control.fleet.observe import Observer
from llmgw.planner.plan import plan as make_plan

EXAMPLE = "llmgw status --watch"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="report as JSON")
    form.add_argument("--watch", action="store_true", help="keep a map of the GPUs on the screen, until Ctrl-C")


def run(args: Namespace) -> None:
    desired = options.read_config_or_cached(args)
    if args.watch:
        from llmgw.cli.watch import watch

        watch(args, desired)
        return
    with live.connected(desired) as fleet:
        snapshot = Observer(fleet).snapshot()
        holder = holder_of(fleet)
    plan = make_plan(desired, snapshot)
    if args.json:
        sys.stdout.write(as_json(status_data(desired, snapshot, plan, holder)))
    else:
        show(status_lines(desired, snapshot, plan, holder))
