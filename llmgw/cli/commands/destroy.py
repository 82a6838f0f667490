from argparse import ArgumentParser, Namespace

from llmgw.cli import options
from llmgw.cli.console import Console, add_apply_flags
from llmgw.control.apply import Apply
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Why
from llmgw.planner.teardown import plan_destroy

EXAMPLE = "llmgw destroy --auto-approve"


def configure(parser: ArgumentParser) -> None:
    add_apply_flags(parser)


def run(args: Namespace) -> None:
    desired = options.read_config_or_cached(args, catalog=False)
    console = Console(desired, ask=not args.auto_approve, as_json=args.json)
    apply = Apply(desired, console, "destroy", plan_destroy, whole=False, destroys=True, timeout=args.timeout)
    console.run_apply(apply)
    if missed := [wait for wait in apply.last_plan.waiting if wait.code is Why.UNREACHABLE]:
        raise LlmgwError("\n".join(f"nothing could be stopped on {wait.name}: {wait.reason}" for wait in missed))
