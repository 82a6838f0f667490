"""One JSON line for each request. A thread writes them, so that a slow disk delays no request."""

import logging
import os
import sys
import threading
import time
from queue import SimpleQueue

import msgspec
from aiohttp import web

from llmgw.gateway.call import Record
from llmgw.model.gateway import STDERR
from llmgw.model.text import iso

MAX_WAITING_LINES = 50_000
GATHER_FOR = 0.05

log = logging.getLogger("llmgw")


class AccessLog:
    def __init__(self) -> None:
        self.target: str | None = None
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._waiting, self._writing = threading.Event(), threading.Lock()
        self._lost, self._trouble = 0, ""
        threading.Thread(target=self._run, daemon=True).start()

    def note(self, request: web.BaseRequest, record: Record) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._lost += 1
            return
        key, tokens, first = record.key, record.tokens, record.first_token_after
        path = request.rel_url.raw_path[:100].encode(errors="replace").decode()
        line = {
            "time": iso(time.time()),
            "level": "info",
            "event": "request",
            "message": f"{request.method} {path} {record.status}",
            "request_id": record.id,
            "client": request.remote,
            "method": request.method,
            "path": path,
            "status": record.status,
            "code": record.code or None,
            "key": key.name or None if key else None,
            "team": key.team or None if key else None,
            "model": record.model or None,
            "served_by": record.served_by or None,
            "replica": record.replica or None,
            "seconds": round(time.monotonic() - record.began, 3),
            "queued_seconds": round(record.queued_for, 3),
            "first_token_seconds": None if first is None else round(first, 3),
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.completion,
            "estimated": tokens.estimated,
        }
        self._lines.put(msgspec.json.encode(line) + b"\n")
        if not self._waiting.is_set():
            self._waiting.set()

    def _run(self) -> None:
        while self._waiting.wait():
            time.sleep(GATHER_FOR)
            self._waiting.clear()
            self.flush()

    def flush(self) -> None:
        with self._writing:
            lines, trouble = [self._lines.get() for _ in range(self._lines.qsize())], ""
            try:
                self._write(lines)
            except OSError as error:
                trouble = f"{self.target} cannot be written: {error.strerror}"
            if self._lost:
                trouble, self._lost = f"{self.target} is too slow", 0
            if trouble and trouble != self._trouble:
                log.warning("lines of the access log are lost: %s", trouble, extra={"fields": {"event": "access_log"}})
            self._trouble = trouble

    def _write(self, lines: list[bytes]) -> None:
        """Each write is of whole lines, since other workers write there too. A pipe keeps only short writes whole."""
        if self.target == STDERR:
            for line in lines:
                os.write(sys.stderr.fileno(), line)
        elif self.target and lines:  # it is opened each time, so that it can be rotated
            with open(os.path.expanduser(self.target), "ab", buffering=0) as file:
                file.write(b"".join(lines))
