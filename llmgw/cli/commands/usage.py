import csv
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from datetime import date
from typing import Any

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, columns, show
from llmgw.cli.usage import read_sheets
from llmgw.control.apply import require_a_node
from llmgw.model.errors import LlmgwError
from llmgw.model.usage import COUNTS, GPU_GROUPS, GPU_HOURS, GROUPS, day_at, gpu_hours, summed
from llmgw.protocol.usage import day_of

EXAMPLE = "llmgw usage --by team --by day --since 30d --csv"
_NAMES = ("team", "key", "model")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(rf"[^a-z]|(true|false)$|({_MONTHS})[a-z]*[-./]?\d[-./\d]*$", re.IGNORECASE)


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    gpus = "report GPU-hours for serving, training, Slurm and idle, instead of requests and tokens"
    parser.add_argument("--gpus", action="store_true", help=gpus)
    groups = "what to sum by; repeatable (default: team, key and model, or node with --gpus)"
    parser.add_argument("--by", action="append", choices=[*GROUPS, "node"], help=groups)
    since = "the first day in UTC, as in 2027-03-01 or 7d (default: all days)"
    parser.add_argument("--since", metavar="WHEN", type=_day, help=since)
    parser.add_argument("--until", metavar="WHEN", type=_day, help="the last day, likewise")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="report as CSV")
    formats.add_argument("--json", action="store_true", help="report as JSON")


def _day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat() if "-" in text else day_at(time.time() - options.duration(text))
    except (ValueError, ArgumentTypeError):
        raise ArgumentTypeError(f'"{text}" is neither a date such as 2027-03-01 nor a time ago such as 7d') from None


def run(args: Namespace) -> None:
    by = list(dict.fromkeys(args.by or (["node"] if args.gpus else _NAMES)))
    groups, counts, sum_up = (GPU_GROUPS, GPU_HOURS, gpu_hours) if args.gpus else (GROUPS, COUNTS, summed)
    if others := [group for group in by if group not in groups]:
        raise LlmgwError(f"--by {others[0]} {'does not go with' if args.gpus else 'needs'} --gpus")
    with live.connected(options.read_config_or_cached(args, catalog=False)) as fleet:
        require_a_node(fleet)
        sheets = read_sheets(fleet, args.since or "")
        rows = sum_up((sheet for sheet in sheets if not args.until or day_of(sheet["name"]) <= args.until), by)
    if args.json:
        sys.stdout.write(as_json({"format": 1, "usage": rows}))
    elif args.csv:
        cells = [
            [_as_text(value) if name in (*_NAMES, "node") else value for name, value in row.items()] for row in rows
        ]
        csv.writer(sys.stdout, lineterminator="\n").writerows([[*by, *counts], *cells])
    elif rows:
        show(columns(_table(rows, by, counts, ",.2f" if args.gpus else ","), indent=""))
    else:
        hint = " A running controller counts GPU-hours, and stores them every minute." if args.gpus else ""
        show([["No usage is recorded" + (" on those days." if args.since or args.until else ".") + hint]])


def _as_text(name: str) -> str:
    """A spreadsheet would take a name such as 1e5, 007, 3-4, MAR1 or TRUE for a number, a date or a truth value."""
    return f"'{name}" if _NOT_TEXT.match(name) else name


def _table(rows: list[dict[str, Any]], by: list[str], counts: Sequence[str], style: str) -> list[list[str]]:
    total = dict.fromkeys(by, " ") | {by[0]: "total"} | {name: sum(row[name] for row in rows) for name in counts}
    heads = {name: name.replace("_", " ").upper() for name in (*by, *counts)}
    widths = {name: max(len(heads[name]), len(f"{total[name]:{style}}")) for name in counts}
    body = [
        [row[name] or "-" for name in by] + [f"{row[name]:>{widths[name]}{style}}" for name in counts]
        for row in (*rows, total)
    ]
    return [[head.rjust(widths.get(name, 0)) for name, head in heads.items()], *body]
