"""Prints the logs of replicas or trainers, from all their nodes at once."""

import json
import threading
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

from llmgw.cli.render.output import show
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent


def print_logs(sources: list[tuple[NodeSession, str]], args: Namespace) -> None:
    chunks: SimpleQueue[tuple[NodeSession, str, Sequence[str]] | LlmgwError | None] = SimpleQueue()

    def read(session: NodeSession, id: str) -> None:
        try:
            for lines in (
                session.require_link().submit(Agent.logs, id=id, lines=args.lines, follow=args.follow).chunks()
            ):
                chunks.put((session, id, lines))
            chunks.put(None)
        except LlmgwError as error:
            chunks.put(LlmgwError(f"{id} on {session.name}: {error}"))

    for source in sources:
        reader = threading.Thread(target=read, args=source, daemon=True)
        reader.start()
        reader.join(0 if args.follow else None)
    errors = []
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end -f
        for _ in sources:
            while isinstance(item := chunks.get(), tuple):
                _print(*item, labelled=len(sources) > 1, as_json=args.json)
            errors += [str(item)] if item else []
    if errors:
        raise LlmgwError("\n".join(errors))


def _print(session: NodeSession, id: str, lines: Sequence[str], labelled: bool, as_json: bool) -> None:
    if as_json:
        print("\n".join(json.dumps({"node": session.name, "replica": id, "line": line}) for line in lines), flush=True)
    else:
        show([(f"{id} {session.name} | " if labelled else "", "dim"), line] for line in lines)
