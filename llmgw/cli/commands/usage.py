import csv
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import date
from typing import Any

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, columns, show
from llmgw.cli.usage import read_sheets
from llmgw.control.apply import require_a_node
from llmgw.model.usage import COUNTS, GROUPS, day_at, summed

EXAMPLE = "llmgw usage --by team --by day --since 30d --csv"
_NAMES = ("team", "key", "model")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(rf"[^a-z]|(true|false)$|({_MONTHS})[a-z]*[-./]?\d[-./\d]*$", re.IGNORECASE)


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    groups = "what to sum by; repeatable (default: team, key and model)"
    parser.add_argument("--by", action="append", choices=GROUPS, help=groups)
    since = "the first day in UTC, as in 2027-03-01 or 7d (default: all days)"
    parser.add_argument("--since", metavar="WHEN", type=_first_day, default=None, help=since)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="report as CSV")
    formats.add_argument("--json", action="store_true", help="report as JSON")


def _first_day(text: str) -> str:
    if "-" not in text:
        return day_at(time.time() - options.duration(text))
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise ArgumentTypeError(f'"{text}" is not a date such as 2027-03-01') from None


def run(args: Namespace) -> None:
    by = list(dict.fromkeys(args.by or _NAMES))
    with live.connected(options.read_config_or_cached(args, catalog=False)) as fleet:
        require_a_node(fleet)
        rows = summed(read_sheets(fleet, args.since or ""), by)
    if args.json:
        sys.stdout.write(as_json({"format": 1, "usage": rows}))
    elif args.csv:
        cells = [[_as_text(value) if name in _NAMES else value for name, value in row.items()] for row in rows]
        csv.writer(sys.stdout, lineterminator="\n").writerows([[*by, *COUNTS], *cells])
    elif rows:
        show(columns(_table(rows, by), indent=""))
    else:
        show([["No usage is recorded" + (f" since {args.since}." if args.since else ".")]])


def _as_text(name: str) -> str:
    """A spreadsheet would take a name such as 1e5, 007, 3-4, MAR1 or TRUE for a number, a date or a truth value."""
    return f"'{name}" if _NOT_TEXT.match(name) else name


def _table(rows: list[dict[str, Any]], by: list[str]) -> list[list[str]]:
    total = dict.fromkeys(by, " ") | {by[0]: "total"} | {name: sum(row[name] for row in rows) for name in COUNTS}
    heads = {name: name.replace("_", " ").upper() for name in (*by, *COUNTS)}
    widths = {name: max(len(heads[name]), len(f"{total[name]:,}")) for name in COUNTS}
    body = [
        [row[name] or "-" for name in by] + [f"{row[name]:>{widths[name]},}" for name in COUNTS]
        for row in (*rows, total)
    ]
    return [[head.rjust(widths.get(name, 0)) for name, head in heads.items()], *body]
