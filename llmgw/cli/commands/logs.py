from argparse import ArgumentParser, Namespace

from llmgw.cli import live, logs, options
from llmgw.cli.render.output import note
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.model.text import did_you_mean, some

EXAMPLE = "llmgw logs smol -f"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a model, or one replica's id")
    options.add_source(parser)
    options.add_json(parser)
    options.add_log_flags(parser)


def run(args: Namespace) -> None:
    with live.connected(options.read_config_or_cached(args, catalog=False)) as fleet:
        logs.print_logs(_sources(fleet, args.name), args)


def _sources(fleet: Fleet, name: str) -> list[tuple[NodeSession, str]]:
    views = [(session, view) for session in fleet.reachable() for view in session.report["replicas"]]
    for session in fleet.sessions.values():
        if not session.reachable:
            note(f"{session.name} is unreachable: {session.error}", "yellow")
    found = sorted(
        (pair for pair in views if name in (pair[1]["model"], pair[1]["id"])), key=lambda pair: pair[1]["started_at"]
    )
    if not found:
        models = sorted({view["model"] for _, view in views})
        hint = did_you_mean(name, models) or (f"there are logs of {some(models, 8)}" if models else "nothing runs")
        raise LlmgwError(f'no reachable node has a replica of "{name}"; {hint}')
    return [(session, view["id"]) for session, view in found]
