import gc
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from llmgw.cli import options
from llmgw.cli.render.output import as_json, show
from llmgw.cli.render.plan import markdown, plan_lines
from llmgw.config.snapshot import read_snapshot
from llmgw.model.codec import encode
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Plan, Why
from llmgw.model.snapshot import Snapshot
from llmgw.model.text import clock, no_node, some, span
from llmgw.planner.mass_stop import mass_stop
from llmgw.planner.node_loss import models_lost
from llmgw.planner.plan import plan as make_plan
from llmgw.planner.predict import as_applied, predict, without
from llmgw.planner.review import with_changes, with_fetches

EXAMPLE = "llmgw plan --observed snapshot.json --without cuda01"


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="report as JSON")
    form.add_argument("--markdown", action="store_true", help="report as Markdown, for a pull request")
    page = "write a page with the fleet before and after; with no FILE, print it"
    parser.add_argument("--html", metavar="FILE", nargs="?", const="-", type=Path, help=page)
    survive = "say which models the loss of any one node would take down, once the plan is applied"
    parser.add_argument("--survive", metavar="1", type=int, choices=[1], help=survive)
    parser.add_argument("--observed", metavar="FILE", type=Path, help="plan against a snapshot, and contact no node")
    parser.add_argument("--predict", metavar="FILE", type=Path, help="write the snapshot that the plan leads to")
    parser.add_argument("--without", metavar="NODE", action="append", default=[], help="as if it were lost; repeatable")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save the plan, for `llmgw apply FILE`")
    parser.add_argument("--detailed-exitcode", action="store_true", help="exit with 2 if there are steps")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 3 if something fits nowhere, or would not survive"
    )


def run(args: Namespace) -> int:
    gc.disable()  # everything built here lives until exit, so garbage collection would only cost time
    for path in filter(None, (args.out, args.predict, args.html)):
        if path.suffix in (".yaml", ".yml", ".lock") and path.exists():
            raise LlmgwError(f"{path} looks like a part of the config, and is not overwritten")
    if args.out and args.without:
        raise LlmgwError("a plan made with --without is about a fleet that does not exist, and cannot be saved")
    desired = _config(args)
    for name in args.without:
        if name not in desired.node_named:
            raise LlmgwError("--without: " + ". ".join(no_node(name, desired.node_named)).strip())
    snapshot, rivals = _snapshot(args, desired)
    if args.without:
        snapshot = without(snapshot, args.without, desired.policy.lost_after)
    plan = with_fetches(make_plan(desired, snapshot), desired, snapshot)
    plan = with_changes(plan, desired, snapshot.cluster_state)
    if harm := mass_stop(desired, snapshot, plan):
        plan = replace(
            plan, warnings=(f"this config needs `llmgw approve` or --allow-mass-stop: {harm}", *plan.warnings)
        )
    if args.out:
        from llmgw.control import saved

        options.write_file(args.out, as_json(saved.to_json(plan, options.origin(args), desired, snapshot)))
    if args.predict:
        options.write_file(args.predict, as_json(encode(as_applied(predict(desired, snapshot, plan), desired))))
    lost = models_lost(desired, predict(desired, snapshot, plan)) if args.survive else {}
    harms = (
        f"losing {node} leaves {some(models, 8)} with no replica and nowhere to go" for node, models in lost.items()
    )
    plan = replace(plan, warnings=(*plan.warnings, *harms))
    if args.html:
        from llmgw.web.page import plan_page

        page = plan_page(desired, snapshot, plan)
        sys.stdout.write(page) if str(args.html) == "-" else options.write_file(args.html, page)
    if str(args.html) != "-":
        _report(args, desired, snapshot, plan, lost)
    if rivals:
        raise LlmgwError(rivals)
    if args.strict and (lost or any(wait.code is Why.NO_FIT for wait in plan.waiting)):
        return 3
    return 2 if args.detailed_exitcode and plan.steps else 0


def _config(args: Namespace) -> Desired:
    if not args.observed:
        return options.read_config(args)
    with TemporaryDirectory(prefix="llmgw-") as cache:  # a dry run leaves the state directory alone
        return options.origin(args).read(Path(cache))


def _snapshot(args: Namespace, desired: Desired) -> tuple[Snapshot, str]:
    if args.observed:
        return read_snapshot(args.observed), ""
    from llmgw.cli.live import observe

    return observe(desired)


def _remark(args: Namespace, snapshot: Snapshot) -> str:
    if not args.observed:
        return ""
    age = time.time() - snapshot.taken_at
    return f"against a snapshot of {clock(snapshot.taken_at)}" + (f", {span(age)} old" if age >= 0 else "")


def _report(args: Namespace, desired: Desired, snapshot: Snapshot, plan: Plan, lost: dict[str, list[str]]) -> None:
    survives = "every model that runs survives the loss of any one node" if args.survive and not lost else ""
    remark = "; ".join(filter(None, (_remark(args, snapshot), survives)))
    if args.json:
        sys.stdout.write(as_json(encode(plan) | ({"survive": lost} if args.survive else {})))
    elif args.markdown:
        sys.stdout.write(markdown(desired, plan, remark))
    else:
        show(plan_lines(desired, plan, remark))
