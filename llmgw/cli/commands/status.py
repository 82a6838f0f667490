import sys
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, show
from llmgw.cli.render.status import status_data, status_lines
from llmgw.control.fleet.lease import controller_holds, holder_of
from llmgw.control.fleet.observe import Observer
from llmgw.control.loop.poller import Tip
from llmgw.control.loop.target import with_own_fetch
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.planner.health import health
from llmgw.planner.plan import plan as make_plan

EXAMPLE = "llmgw status --watch"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="report as JSON")
    form.add_argument("--watch", action="store_true", help="keep a map of the GPUs on the screen, until Ctrl-C")


def _tip(args: Namespace, desired: Desired, error: LlmgwError | None) -> Tip:
    if not error:
        return Tip(revision(desired), desired, fetched_at=0)
    from llmgw.source.mirror import GitError  # only a git URL has an earlier commit to fall back on

    if isinstance(error, GitError):
        return Tip(fetch_error=str(error))
    newest = next(options.origin(args).mirror(options.git_cache()).recent(args.ref, 1), None)
    return Tip(newest.sha if newest else None, fault=str(error), fetched_at=0)


def run(args: Namespace) -> None:
    desired, error = options.read_config_and_error(args)
    if args.watch:
        from llmgw.cli.watch import watch

        watch(args, desired)
        return
    with live.connected(desired) as fleet:
        snapshot = Observer(fleet).snapshot()
        holder, controlled = holder_of(fleet), controller_holds(fleet)
    plan = make_plan(desired, snapshot)
    tip = _tip(args, desired, error)
    verdict = health(desired, with_own_fetch(snapshot, tip, controlled=controlled), plan, unattended=not holder)
    if args.json:
        sys.stdout.write(as_json(status_data(desired, snapshot, plan, verdict, holder)))
    else:
        show(status_lines(desired, snapshot, plan, verdict, holder))
