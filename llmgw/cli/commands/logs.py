from argparse import ArgumentParser, Namespace

from llmgw.cli import live, logs, options
from llmgw.cli.render.output import note
from llmgw.control.fleet import Fleet
from llmgw.control.member import Member
from llmgw.model.errors import LlmgwError
from llmgw.model.words import did_you_mean, some

EXAMPLE = "llmgw logs smol -f"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a model, or one replica's id")
    options.add_source(parser)
    options.add_json(parser)
    options.add_log_flags(parser)


def run(args: Namespace) -> None:
    with live.connected(options.read_config_anyhow(args, catalog=False)) as fleet:
        logs.print_logs(_sources(fleet, args.name), args)


def _sources(fleet: Fleet, name: str) -> list[tuple[Member, str]]:
    views = [(member, view) for member in fleet.reachable() for view in member.report["replicas"]]
    for member in fleet.members.values():
        if not member.reachable:
            note(f"{member.name} is unreachable: {member.error}", "yellow")
    found = sorted(
        (pair for pair in views if name in (pair[1]["model"], pair[1]["id"])), key=lambda pair: pair[1]["started_at"]
    )
    if not found:
        models = sorted({view["model"] for _, view in views})
        hint = did_you_mean(name, models) or (f"there are logs of {some(models, 8)}" if models else "nothing runs")
        raise LlmgwError(f'no reachable node has a replica of "{name}"; {hint}')
    return [(member, view["id"]) for member, view in found]
