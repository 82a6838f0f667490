import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from llmgw.cli import options
from llmgw.cli.render.output import Line, Span, as_json, columns, note, show
from llmgw.control.doctor.findings import Finding, Level
from llmgw.control.doctor.nodes import examine
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.session import NodeSession
from llmgw.control.relay.relays import relaying_trials
from llmgw.model.errors import LlmgwError
from llmgw.model.text import count, no_node

EXAMPLE = "llmgw doctor cuda01"
_STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.PROBLEM: "bold red"}
_MAX_PARALLEL, _MAX_NODES_SHOWN_IN_FULL = 32, 3


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("nodes", metavar="NODE", nargs="*", help="default: all")
    engines = "also install each engine that a node would run, and try it there with a tiny model"
    parser.add_argument("--engines", action="store_true", help=engines)
    options.add_source(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    desired = options.read_config_or_cached(args)
    for name in args.nodes:
        if name not in desired.node_named:
            raise LlmgwError(". ".join(no_node(name, desired.node_named)).strip())
    nodes = tuple(node for node in desired.nodes if node.name in args.nodes or not args.nodes)
    # The fleet closes first, so that Ctrl-C does not wait for the trials.
    fleet = Fleet(replace(desired, nodes=nodes), watch=args.engines)
    with ThreadPoolExecutor(_MAX_PARALLEL) as pool, fleet, relaying_trials(fleet, desired):
        fleet.connect()
        seen = Observer(fleet).snapshot(store_last_seen=False).node_named

        def findings_of(session: NodeSession) -> list[Finding]:
            on_progress = (lambda doing: note(f"  {session.name}: {doing}", "dim")) if args.engines else None
            return examine(desired, session, seen[session.name], fleet.dialer, on_progress)

        found = dict(zip(fleet.sessions, pool.map(findings_of, fleet.sessions.values()), strict=True))
    levels = [finding.level for findings in found.values() for finding in findings]
    if args.json:
        rows = [{"node": name, **asdict(finding)} for name, findings in found.items() for finding in findings]
        sys.stdout.write(as_json({"format": 1, "ok": Level.PROBLEM not in levels, "findings": rows}))
    else:
        totals = " and ".join(count(levels.count(level), level) for level in (Level.PROBLEM, Level.WARNING))
        lines = [
            line
            for name, findings in found.items()
            for line in _lines(name, findings, len(found) <= _MAX_NODES_SHOWN_IN_FULL)
        ]
        show([*lines, [(f"{count(len(found), 'node')}: {totals}.", "bold")]])
    return int(Level.PROBLEM in levels)


def _lines(name: str, findings: list[Finding], in_full: bool) -> list[Line]:
    """Unless `in_full` is set, shows only the findings that need a fix."""
    rows: list[list[Span]] = []
    for finding in findings:
        if in_full or finding.fix:
            rows.append([(finding.level, _STYLES[finding.level]), finding.check, finding.message])
            rows += [["", "", (f"fix: {finding.fix}", "bold")]] if finding.fix else []
    return [[(name, "bold")], *columns(rows), []] if rows else []
