import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

from llmgw.cli import options
from llmgw.cli.render.output import Line, Span, as_json, columns, show
from llmgw.model.errors import LlmgwError
from llmgw.model.text import clock, iso, short
from llmgw.store.history import History

EXAMPLE = "llmgw history 12"
_STYLES = {"done": "green", "failed": "red"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", type=options.whole_number, help="show this apply's steps")
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument("-n", "--number", type=options.whole_number, default=20, help="how many (default: 20)")


def run(args: Namespace) -> None:
    """The history comes from this machine's state directory, whatever -C says."""
    history = History()
    applies = history.latest(args.number, args.id)
    if args.id is not None and not applies:
        raise LlmgwError(f"{history.path} has no apply {args.id}")
    if args.json:
        rows = [{**row, "began": iso(row["began"]), "ended": row["ended"] and iso(row["ended"])} for row in applies]
        sys.stdout.write(as_json({"format": 1, "applies": rows}))
    elif not applies:
        show([[f"No apply is recorded in {history.path}."]])
    else:
        show([*columns([_row(row) for row in applies], indent=""), *(_steps(applies[0]) if args.id else ())])


def _row(apply: dict[str, Any]) -> list[Span]:
    actions = ", ".join(f"{number} {action}" for action, number in Counter(s["action"] for s in apply["steps"]).items())
    what = f'"{apply["subject"][:60]}" by {apply["author"]}' if apply["subject"] is not None else ""
    outcome = apply["outcome"], _STYLES.get(apply["outcome"], "yellow")
    return [
        str(apply["id"]),
        clock(apply["began"]),
        apply["cluster"],
        apply["command"],
        outcome,
        actions,
        short(apply["revision"]),
        what,
    ]


def _steps(apply: dict[str, Any]) -> list[Line]:
    rows: list[list[Span]] = [
        [
            (s["result"], _STYLES.get(s["result"], "yellow")),
            s["action"],
            s.get("replica") or s.get("job", ""),
            s["node"],
            s["message"] or s["reason"],
        ]
        for s in apply["steps"]
    ]
    return [[], *columns(rows)]
