from argparse import ArgumentParser, Namespace

from llmgw.cli import operator, options
from llmgw.control.apply import Apply
from llmgw.model.errors import LlmgwError
from llmgw.model.plan import Why
from llmgw.planner.plan import plan_destroy

EXAMPLE = "llmgw destroy --auto-approve"


def configure(parser: ArgumentParser) -> None:
    operator.add_flags(parser)


def run(args: Namespace) -> None:
    desired = options.read_config_anyhow(args, catalog=False)
    console = operator.Console(desired, ask=not args.auto_approve, as_json=args.json)
    apply = Apply(desired, console, "destroy", plan_destroy, whole=False, timeout=args.timeout)
    console.carry_out(apply)
    if missed := [wait for wait in apply.last_plan.waiting if wait.code is Why.UNREACHABLE]:
        raise LlmgwError("\n".join(f"nothing could be stopped on {wait.name}: {wait.reason}" for wait in missed))
