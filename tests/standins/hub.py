"""A stand-in for the Hugging Face hub, for the faults that the real one will not show on request."""

import hashlib
import json
import re
import sys
import threading
import time
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import unquote

PAGE = 3


class Hub:
    def __init__(self, address="127.0.0.1"):
        self.repos = {}  # name to {commit: files}; the last is main
        self.requests = []  # (path, Range, Authorization)
        self.token = None  # if set, every repo is gated
        self.cut_after = None  # bytes of each answer
        self.corrupt = False
        self.claims_size = None
        self.redirect_to = None
        self.rate = None  # bytes a second, on each connection
        self.ranges = "all"  # or "open", for only those without an end, or "none"
        self.busy = None  # the headers of a 429, until `busy_until`
        self.busy_until = 0
        self.connections = threading.Semaphore(1000)  # for files; any more get a 503
        self.flowing = threading.Event()
        self.flowing.set()
        self.sent = 0
        self.counting = threading.Lock()
        self._server = _Server((address, 0), _Handler)
        self._server.hub = self
        self.url = f"http://{address}:{self._server.server_port}"
        self.env = {"HF_ENDPOINT": self.url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repo, files):
        commit = hashlib.sha1(repr([(name, _digests(files[name])) for name in sorted(files)]).encode()).hexdigest()
        self.repos.setdefault(repo, {})[commit] = files
        return commit

    def downloads(self):
        return [request for request in self.requests if "/resolve/" in request[0]]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer would look its own name up, which in a test host takes long
        self.server_port = self.server_address[1]

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*_)


@lru_cache(maxsize=32)
def _digests(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(), hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.path, self.headers["Range"], self.headers["Authorization"]))
        match = re.match(
            r"(?:/api/models|/api)?/((?:datasets/)?[^/]+/[^/]+)/(revision|tree|resolve)/([^/?]+)/?([^?]*)", self.path
        )
        if time.monotonic() < hub.busy_until:
            return self.reply(429, **hub.busy)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if not match or match[1] not in hub.repos:
            return self.reply(404)
        commit = list(hub.repos[match[1]])[-1] if match[3] == "main" else match[3]
        files = hub.repos[match[1]][commit]
        if match[2] == "revision":
            about = {"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(about).encode())
        if match[2] == "tree":
            return self.tree(hub, files)
        if hub.redirect_to:
            return self.reply(302, Location=hub.redirect_to + self.path)
        if not hub.connections.acquire(blocking=False):
            return self.reply(503)
        try:
            return self.file(hub, commit, files[unquote(match[4])])
        finally:
            hub.connections.release()

    do_HEAD = do_GET

    def tree(self, hub, files):
        at = int(self.path.partition("cursor=")[2] or 0)
        listing = []
        for name, data in sorted(files.items())[at : at + PAGE]:
            item = {"type": "file", "path": name, "size": hub.claims_size or len(data)}
            item["oid"], sha256 = _digests(data)
            lfs = {"oid": sha256, "size": item["size"], "pointerSize": 134}
            listing.append(item | ({} if name.endswith(".json") else {"lfs": lfs}))
        following = f'<{hub.url}{self.path.partition("?")[0]}?recursive=true&cursor={at + PAGE}>; rel="next"'
        return self.reply(200, json.dumps(listing).encode(), **({"Link": following} if at + PAGE < len(files) else {}))

    def file(self, hub, commit, data):
        span = None if hub.ranges == "none" else self.headers["Range"]
        start, _, end = (span or "bytes=0-")[6:].partition("-")
        if end and hub.ranges == "open":
            return self.reply(400)
        if span and int(start) >= len(data):
            return self.reply(416)
        part = memoryview(bytes(len(data)) if hub.corrupt else data)[int(start) : int(end or len(data)) + 1]
        headers = {"Content-Length": len(part), "X-Repo-Commit": commit, "ETag": f'"{_digests(data)[1]}"'}
        headers |= {"Content-Range": f"bytes {start}-{int(start) + len(part) - 1}/{len(data)}"} if span else {}
        hub.flowing.wait()
        self.reply(206 if span else 200, **headers)
        part, began = part[: hub.cut_after if self.command == "GET" else 0], time.monotonic()
        for at in range(0, len(part), 2**16):
            block = part[at : at + 2**16]
            if hub.rate:
                time.sleep(max(0, began + (at + len(block)) / hub.rate - time.monotonic()))
            with hub.counting:
                hub.sent += len(block)
            self.wfile.write(block)
        return None
