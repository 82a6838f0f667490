import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from llmgw.cli import options
from llmgw.cli.render.output import Span, as_json, columns, note, show
from llmgw.control import prefetch
from llmgw.control.apply import require_a_node
from llmgw.control.engine_client import find_model
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.session import NodeSession
from llmgw.control.relay.relays import relaying_trials
from llmgw.model.desired import Desired, Model, NodeState
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import SeenNode
from llmgw.model.source import hub_source
from llmgw.model.text import count, no_node, size
from llmgw.protocol.launch import TrialLaunch

EXAMPLE = "llmgw prefetch llama-70b --ref next-week"
_NOWHERE = "none of these nodes could run it; `llmgw plan` says why"
_EVICTED = "it was deleted again to make room for another; raise weights.budget_gb"


@dataclass(frozen=True)
class Fetched:
    node: str | None  # None: no node could run the model
    model: str | None  # None: the node is unreachable
    profile: str | None = None
    error: str | None = None


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="*", help="default: all")
    parser.add_argument("--node", action="append", default=[], help="only on this node; repeatable")
    options.add_source(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    desired = options.read_config(args)
    models = [find_model(desired, name) for name in dict.fromkeys(args.models)] or desired.models
    for name in args.node:
        if name not in desired.node_named:
            raise LlmgwError("--node: " + ". ".join(no_node(name, desired.node_named)).strip())
    try:
        found = _on_all_nodes(desired, models, args.node)
    except KeyboardInterrupt:
        raise LlmgwError("interrupted; the downloads stop, and the next prefetch or start resumes them") from None
    placed = {row.model for row in found}
    nowhere = [model.name for model in models if model.name not in placed]
    if args.models:
        found += [Fetched(None, name, error=_NOWHERE) for name in nowhere]
    failed = sum(row.error is not None for row in found)
    if args.json:
        sys.stdout.write(as_json({"format": 1, "ok": not failed, "prefetched": [asdict(row) for row in found]}))
    else:
        skipped: list[list[Span]] = [[("skipped", "yellow"), "", name, "no node could run it"] for name in nowhere]
        nodes = count(len({row.node for row in found if not row.error}), "node")
        summary = f"Prefetched on {nodes}" + (f"; {failed} failed." if failed else ". Nothing was started.")
        show([*columns([*map(_row, found), *([] if args.models else skipped)]), [(summary, "bold")]])
    return int(bool(failed))


def _row(row: Fetched) -> list[Span]:
    state = ("failed", "bold red") if row.error else ("fetched", "green")
    return [state, row.node or "", f"{row.model} ({row.profile})" if row.profile else row.model or "", row.error or ""]


def _on_all_nodes(desired: Desired, models: Sequence[Model], only: Sequence[str]) -> list[Fetched]:
    """With peers, the other nodes are connected too, since they may have the weights."""
    nodes = [node for node in desired.nodes if (node.name in only if only else node.state is not NodeState.DRAINED)]
    nodes = [node for node in nodes if any(node.matches(model.node_selector) for model in models)]
    wanted, has_peers = {node.name for node in nodes}, any(node.weights.peers for node in nodes)
    if not nodes:
        return []
    cluster = desired if has_peers else replace(desired, nodes=tuple(nodes))
    # The fleet closes first, so that Ctrl-C does not wait for the downloads.
    with ThreadPoolExecutor(len(nodes)) as pool, Fleet(cluster, watch=True) as fleet, relaying_trials(fleet, desired):
        fleet.connect()
        require_a_node(fleet)
        seen = Observer(fleet).snapshot(store_last_seen=False).node_named
        sessions = [session for session in fleet.sessions.values() if session.name in wanted]
        results = pool.map(lambda session: _on_node(desired, models, session, seen[session.name]), sessions)
        return [row for rows in results for row in rows]


def _on_node(desired: Desired, models: Sequence[Model], session: NodeSession, seen: SeenNode) -> list[Fetched]:
    if not session.reachable:
        return [Fetched(session.name, None, error=f"it is unreachable: {session.error}")]
    sources: dict[Fetched, set[str]] = {}
    for model in models:
        for placed, launch in prefetch.of_model(desired, model, session.node, seen):
            row = Fetched(session.name, model.name, placed.profile.name)
            try:
                for doing in _fetch(session, launch, desired.root):
                    note(f"  {session.name}: {model.name}: {doing}", "dim")
                sources[row] = set(filter(hub_source, placed.profile.sources))
            except LlmgwError as error:
                sources[replace(row, error=str(error))] = set()
    try:
        kept = set(session.ask_for_report(session.require_link()).result()["weights"])
    except LlmgwError:
        return list(sources)
    return [row if needed <= kept else replace(row, error=_EVICTED) for row, needed in sources.items()]


def _fetch(session: NodeSession, launch: TrialLaunch, config_root: str) -> Iterator[str]:
    """Yields what the node is doing, and each quarter of a download."""
    last = None
    for update in prefetch.begin(session, launch, config_root).chunks():
        prefetch.check(update)
        done, total = update.get("progress") or (0, 0)
        if "doing" in update and last != (stage := (update["doing"], 4 * done // total if total else 0)):
            last = stage
            yield update["doing"] + (f", {size(done)} of {size(total)}" if stage[1] else "")
