import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace

from llmgw.cli import options
from llmgw.cli.render.output import Line, Span, as_json, columns, show
from llmgw.control.doctor import Finding, Level, examine
from llmgw.control.fleet import Fleet
from llmgw.control.observe import Observer
from llmgw.model.errors import LlmgwError
from llmgw.model.words import count, no_node

EXAMPLE = "llmgw doctor cuda01"
_STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.PROBLEM: "bold red"}
_AT_ONCE, _SHOWN_WHOLE = 32, 3


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("nodes", metavar="NODE", nargs="*", help="default: all")
    options.add_source(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    desired = options.read_config_anyhow(args)
    for name in args.nodes:
        if name not in desired.node_named:
            raise LlmgwError(". ".join(no_node(name, desired.node_named)).strip())
    nodes = tuple(node for node in desired.nodes if node.name in args.nodes or not args.nodes)
    with Fleet(replace(desired, nodes=nodes)) as fleet, ThreadPoolExecutor(_AT_ONCE) as pool:
        with suppress(LlmgwError):  # what it says of a node is that node's finding
            fleet.connect()
        seen = Observer(fleet).snapshot(leave_sightings=False).node_named
        results = pool.map(lambda member: examine(desired, member, seen[member.name]), fleet.members.values())
        found = dict(zip(fleet.members, results, strict=True))
    levels = [finding.level for findings in found.values() for finding in findings]
    if args.json:
        rows = [{"node": name, **asdict(finding)} for name, findings in found.items() for finding in findings]
        sys.stdout.write(as_json({"format": 1, "ok": Level.PROBLEM not in levels, "findings": rows}))
    else:
        totals = " and ".join(count(levels.count(level), level) for level in (Level.PROBLEM, Level.WARNING))
        lines = [
            line for name, findings in found.items() for line in _lines(name, findings, len(found) <= _SHOWN_WHOLE)
        ]
        show([*lines, [(f"{count(len(found), 'node')}: {totals}.", "bold")]])
    return int(Level.PROBLEM in levels)


def _lines(name: str, findings: list[Finding], whole: bool) -> list[Line]:
    """Of many nodes, only what is wrong."""
    rows: list[list[Span]] = []
    for finding in findings:
        if whole or finding.fix:
            rows.append([(finding.level, _STYLES[finding.level]), finding.check, finding.message])
            rows += [["", "", (f"fix: {finding.fix}", "bold")]] if finding.fix else []
    return [[(name, "bold")], *columns(rows), []] if rows else []
