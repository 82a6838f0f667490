"""Downloads one file over HTTP: in pieces on several connections if the server allows that, and else on one."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Mapping
from http.client import HTTPException, HTTPResponse

from llmgw.agent.part import Part
from llmgw.agent.web import CONNECTIONS, NETWORK_ERRORS, Denied, Retries, Web, is_same_server, shown
from llmgw.protocol.errors import ErrorKind, Refusal

_BLOCK = 2**18
_PIECES, _LARGEST_PIECE = 64, 32 * 2**20
_TO_THE_END = 2**62


def download(web: Web, url: str, headers: Mapping[str, str], part: Part) -> None:
    """Returns once the file has its name."""
    size = part.size or 0
    step = min(max(-(-size // _PIECES), _BLOCK), _LARGEST_PIECE)
    pieces = [(start, min(start + step, size)) for start in range(part.prefix, size, step)]
    is_plain = not part.prefix and len(pieces) < 2
    if len(pieces) < 2 or not _Transfer(web, url, headers, part).run(pieces):
        _Transfer(web, url, headers, part).run([(part.prefix, _TO_THE_END)])
    if part.finish():
        return
    if not is_plain:  # what an earlier run left may be damaged, or the server may be wrong about ranges
        part.restart()
        _Transfer(web, url, headers, part).run([(0, _TO_THE_END)])
        if part.finish():
            return
    part.discard()
    raise Refusal(f"{shown(url)} does not have the digest {part.digest}; the download was deleted", ErrorKind.DOWNLOAD)


class _Interrupted(Exception):
    """The network's fault, as opposed to the disk's. Its `__cause__` says how."""


class _NoPieces(Exception):
    """The server does not serve the file in pieces."""


class _Transfer:
    """The threads take pieces in order. The first works alone, until the server has shown that it serves ranges."""

    def __init__(self, web: Web, url: str, headers: Mapping[str, str], part: Part) -> None:
        self._web, self._url, self._headers, self._part = web, url, headers, part
        self._location = url  # where the hub has sent this file's requests. Asking it for each piece would be slow
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        self._is_parallel = False

    def run(self, pieces: list[tuple[int, int]]) -> bool:
        """Says whether it got them. If not, the server may still give the rest in one answer."""
        self._todo, self._unfinished = list(pieces), len(pieces)
        self._spawn(1)
        try:
            while not self._ended.wait(0.02 if self._part.is_followed else 0):
                self._part.follow()
        finally:
            with self._lock:  # no thread writes after this
                self._ended.set()
        if isinstance(self._error, _NoPieces):
            self._part.drop_pieces()
        elif self._error:
            raise self._error
        return not self._error

    def _spawn(self, number: int) -> None:
        for _ in range(number):
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        retries, received = Retries(self._web, self._url), self._web.received
        try:
            while not self._ended.is_set():
                try:
                    with self._web.connections:
                        if not self._fetch_next():
                            return
                except _Interrupted as error:
                    if self._web.received != received:  # the server may only be limiting its connections
                        retries, received = Retries(self._web, self._url), self._web.received
                    assert isinstance(error.__cause__, Exception)
                    self._ended.wait(retries.pause_after(error.__cause__))
        except Exception as error:
            with self._lock:
                self._error = self._error if self._ended.is_set() else error
                self._ended.set()

    def _fetch_next(self) -> bool:
        """Says whether there was a piece. What is left of a piece that fails is for any thread to take."""
        with self._lock:
            if self._ended.is_set() or not self._todo:
                return False
            span = [*heapq.heappop(self._todo)]
        try:
            self._fetch(span)
        except _Interrupted:
            with self._lock:
                heapq.heappush(self._todo, (span[0], span[1]))
            raise
        with self._lock:
            self._unfinished -= 1
            if not self._unfinished:
                self._ended.set()
        return True

    def _fetch(self, span: list[int]) -> None:
        """It moves the span's start as bytes arrive."""
        if not (response := self._open(*span)):
            return
        with response:
            if response.status == 206 and span[1] != _TO_THE_END:
                self._go_parallel(response.url)
            elif response.status != 206:  # this is the whole file
                if self._is_parallel:
                    raise _NoPieces
                span[:] = 0, _TO_THE_END
                self._todo, self._unfinished = [], 1
            end = span[0] + response.length if span[1] == _TO_THE_END and response.length else span[1]
            if span[1] == _TO_THE_END != end:
                self._part.size = end
            while span[0] < end and not self._ended.is_set():
                if not (data := _read(response, min(_BLOCK, end - span[0]))):
                    if end == _TO_THE_END:
                        return
                    raise _Interrupted from HTTPException("the connection was cut")
                self._write(span[0], data)
                span[0] += len(data)

    def _write(self, at: int, data: bytes) -> None:
        """A server that ignores ranges sends the prefix again, which is skipped."""
        with self._lock:
            known = max(0, self._part.prefix - at)
            if known < len(data) and not self._ended.is_set():
                self._part.write(at + known, data[known:])
                self._web.received += len(data) - known

    def _open(self, start: int, end: int) -> HTTPResponse | None:
        url, is_piece = self._location, end != _TO_THE_END
        headers = dict(self._headers) if url == self._url else {}
        if start or is_piece:
            headers["Range"] = f"bytes={start}-{end - 1 if is_piece else ''}"
        try:
            return self._web.open(url, headers)
        except Denied as denied:
            if url != self._url:  # a signed address expires
                self._location = self._url
                raise _Interrupted from denied
            if is_piece:
                raise _NoPieces from None
            if denied.status == 416:  # nothing is left; the digest will tell whether that is right
                return None
            raise
        except NETWORK_ERRORS as error:
            self._location = self._url
            if is_piece and not self._is_parallel and getattr(error, "code", None) in (500, 501):
                raise _NoPieces from None
            raise _Interrupted from error

    def _go_parallel(self, location: str) -> None:
        self._location = self._url if is_same_server(location, self._url) else location
        if not self._is_parallel:
            self._is_parallel = True
            self._spawn(min(CONNECTIONS - 1, len(self._todo)))


def _read(response: HTTPResponse, length: int) -> bytes:
    try:
        return response.read(length)
    except NETWORK_ERRORS as error:
        raise _Interrupted from error
