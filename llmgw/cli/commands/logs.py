import json
import threading
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from queue import SimpleQueue

from llmgw.cli import live, options
from llmgw.cli.render.output import note, show
from llmgw.control.fleet import Fleet
from llmgw.control.member import Member
from llmgw.model.errors import LlmgwError
from llmgw.model.words import did_you_mean, some

EXAMPLE = "llmgw logs smol -f"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a model, or one replica's id")
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until the replicas are stopped")
    parser.add_argument("-n", "--lines", type=options.whole_number, default=100, help="of each replica (default: 100)")


def run(args: Namespace) -> None:
    with live.connected(options.read_config_anyhow(args, catalog=False)) as fleet:
        sources = _sources(fleet, args.name)
        heard: SimpleQueue[tuple[Member, str, list[str]] | LlmgwError | None] = SimpleQueue()

        def read(member: Member, id: str) -> None:
            try:
                for lines in member.require_link().submit("logs", id=id, lines=args.lines, follow=args.follow).chunks():
                    heard.put((member, id, lines))
                heard.put(None)
            except LlmgwError as error:
                heard.put(LlmgwError(f"{id} on {member.name}: {error}"))

        for source in sources:
            reader = threading.Thread(target=read, args=source, daemon=True)
            reader.start()
            reader.join(0 if args.follow else None)
        errors = []
        with suppress(KeyboardInterrupt):  # the way to end -f
            for _ in sources:
                while isinstance(item := heard.get(), tuple):
                    _print(*item, labelled=len(sources) > 1, as_json=args.json)
                errors += [str(item)] if item else []
        if errors:
            raise LlmgwError("\n".join(errors))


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


def _print(member: Member, id: str, lines: list[str], labelled: bool, as_json: bool) -> None:
    if as_json:
        print("\n".join(json.dumps({"node": member.name, "replica": id, "line": line}) for line in lines), flush=True)
    else:
        show([(f"{id} {member.name} | " if labelled else "", "dim"), line] for line in lines)
