"""Copies an item from one shelf to another, a piece at a time. Nodes have no way to each other, so it passes here."""

import base64
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

from llmgw.agent.artifacts import PIECE_BYTES, ArtifactStore, described
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.errors import Refusal

Meter = Callable[[int, int], None]  # bytes so far, and in all


class End(Protocol):
    def do(self, method: str, item: str, **args: Any) -> Generator[None, None, Any]:
        """One of Shelf's methods. It yields while it waits."""


class OnNode:
    def __init__(self, session: NodeSession) -> None:
        self._member = session

    def do(self, method: str, item: str, **args: Any) -> Generator[None, None, Any]:
        if "piece" in args:
            args["piece"] = base64.b64encode(args["piece"]).decode()
        answer = yield from self._member.ask("shelf", method=method, item=item, **args)
        return base64.b64decode(answer) if method == "piece" else answer


class Here:
    def __init__(self, artifacts: ArtifactStore) -> None:
        self._store = artifacts

    def do(self, method: str, item: str, **args: Any) -> Generator[None, None, Any]:
        yield from ()
        try:
            return getattr(self._store, method)(item, **args)
        except (Refusal, OSError) as error:
            raise LlmgwError(f"the state directory {self._store.folder}: {error}") from None


class InMemory:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    def do(self, method: str, item: str, **args: Any) -> Generator[None, None, Any]:
        yield from ()
        if method == "manifest":
            return {name: described(data) for name, data in self._files.items()}
        return self._files[args["name"]][args["number"] * PIECE_BYTES : (args["number"] + 1) * PIECE_BYTES]


def fetch(item: str, sources: Sequence[End], target: End, meter: Meter) -> Iterator[None]:
    """From the first source that has it whole. The next goes on where that one failed."""
    if not sources:
        raise LlmgwError(f"no reachable node has {item}")
    for source in sources:
        try:
            return (yield from _copy(item, source, target, meter))
        except LlmgwError:
            if source is sources[-1]:
                raise
    return None


def _copy(item: str, source: End, target: End, meter: Meter) -> Generator[None, None, None]:
    manifest = yield from source.do("manifest", item)
    needed = yield from target.do("begin", item, manifest=manifest)
    if needed is None:
        return
    done, total = sum(needed.values()) * PIECE_BYTES, sum(file["size"] for file in manifest.values())
    for name, file in manifest.items():
        for number, digest in list(enumerate(file["pieces"]))[needed[name] :]:
            piece = yield from source.do("piece", item, name=name, number=number)
            yield from target.do("put", item, name=name, number=number, piece=piece, digest=digest)
            meter(done := done + len(piece), total)
    yield from target.do("finish", item)
