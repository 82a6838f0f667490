"""Copies an artifact between nodes, or to the state directory.

Nodes cannot reach each other, so every piece passes through the controller.
"""

import base64
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from llmgw.agent.artifacts import PIECE_BYTES, ArtifactStore, described
from llmgw.control.fleet.session import NodeSession
from llmgw.model.errors import LlmgwError
from llmgw.protocol.agent import Agent, Manifest
from llmgw.protocol.errors import Refusal

Meter = Callable[[int, int], None]  # bytes done, and total bytes


T = TypeVar("T")
Pending = Generator[None, None, T]  # yields while it waits for a node


class Source(Protocol):
    def manifest(self, item: str) -> Pending[Manifest]: ...
    def piece(self, item: str, name: str, number: int, digest: str) -> Pending[bytes]: ...


class Target(Protocol):
    """`ArtifactStore` says what these do."""

    def begin(self, item: str, manifest: Manifest) -> Pending[Mapping[str, int] | None]: ...
    def put(self, item: str, name: str, number: int, piece: bytes, digest: str) -> Pending[None]: ...
    def finish(self, item: str) -> Pending[None]: ...


class OnNode(Source, Target):
    def __init__(self, session: NodeSession) -> None:
        self._session = session

    def manifest(self, item: str) -> Pending[Manifest]:
        return self._session.ask(Agent.artifact_manifest, item=item)

    def piece(self, item: str, name: str, number: int, digest: str) -> Pending[bytes]:
        text = yield from self._session.ask(Agent.artifact_piece, item=item, name=name, number=number, digest=digest)
        return base64.b64decode(text)

    def begin(self, item: str, manifest: Manifest) -> Pending[Mapping[str, int] | None]:
        return self._session.ask(Agent.artifact_begin, item=item, manifest=manifest)

    def put(self, item: str, name: str, number: int, piece: bytes, digest: str) -> Pending[None]:
        text = base64.b64encode(piece).decode()
        return self._session.ask(Agent.artifact_put, item=item, name=name, number=number, piece=text, digest=digest)

    def finish(self, item: str) -> Pending[None]:
        return self._session.ask(Agent.artifact_finish, item=item)


class Local(Source, Target):
    """The artifacts in this machine's state directory."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store

    def manifest(self, item: str) -> Pending[Manifest]:
        return self._do(lambda: self._store.manifest(item))

    def piece(self, item: str, name: str, number: int, digest: str) -> Pending[bytes]:
        return self._do(lambda: self._store.piece(item, name, number, digest))

    def begin(self, item: str, manifest: Manifest) -> Pending[Mapping[str, int] | None]:
        return self._do(lambda: self._store.begin(item, manifest))

    def put(self, item: str, name: str, number: int, piece: bytes, digest: str) -> Pending[None]:
        return self._do(lambda: self._store.put(item, name, number, piece, digest))

    def finish(self, item: str) -> Pending[None]:
        return self._do(lambda: self._store.finish(item))

    def _do(self, action: Callable[[], T]) -> Pending[T]:
        yield from ()
        try:
            return action()
        except (Refusal, OSError) as error:
            raise LlmgwError(f"the state directory {self._store.folder}: {error}") from None


class InMemory(Source):
    """Files from the config repo."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    def manifest(self, item: str) -> Pending[Manifest]:
        yield from ()
        return {name: described(data) for name, data in self._files.items()}

    def piece(self, item: str, name: str, number: int, digest: str) -> Pending[bytes]:
        yield from ()
        return self._files[name][number * PIECE_BYTES : (number + 1) * PIECE_BYTES]


def fetch(item: str, sources: Sequence[Source], target: Target, meter: Meter) -> Iterator[None]:
    """Tries the sources in order. If a source fails, the next resumes the copy from there."""
    if not sources:
        raise LlmgwError(f"no reachable node has {item}")
    for source in sources:
        try:
            return (yield from _copy(item, source, target, meter))
        except LlmgwError:
            if source is sources[-1]:
                raise
    return None


def _copy(item: str, source: Source, target: Target, meter: Meter) -> Pending[None]:
    manifest = yield from source.manifest(item)
    needed = yield from target.begin(item, manifest)
    if needed is None:
        return
    done, total = sum(needed.values()) * PIECE_BYTES, sum(file["size"] for file in manifest.values())
    for name, file in manifest.items():
        for number, digest in list(enumerate(file["pieces"]))[needed[name] :]:
            piece = yield from source.piece(item, name, number, digest)
            yield from target.put(item, name, number, piece, digest)
            meter(done := done + len(piece), total)
    yield from target.finish(item)
