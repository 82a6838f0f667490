"""A stand-in for the Hugging Face hub, for the faults that the real one will not show on request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PAGE = 3


class Hub:
    def __init__(self):
        self.repos = {}  # name to {commit: files}; the last is main
        self.requests = []  # (path, Range, Authorization)
        self.token = None  # if set, every repo is gated
        self.cut_after = None  # bytes of each answer
        self.corrupt = False
        self.claims_size = None
        self.redirect_to = None
        self.flowing = threading.Event()
        self.flowing.set()
        self.sent = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"HF_ENDPOINT": self.url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repo, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault(repo, {})[commit] = files
        return commit

    def downloads(self):
        return [request for request in self.requests if "/resolve/" in request[0]]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.path, self.headers["Range"], self.headers["Authorization"]))
        match = re.match(
            r"(?:/api/models|/api)?/((?:datasets/)?[^/]+/[^/]+)/(revision|tree|resolve)/([^/?]+)/?([^?]*)", self.path
        )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if not match or match[1] not in hub.repos:
            return self.reply(404)
        commit = list(hub.repos[match[1]])[-1] if match[3] == "main" else match[3]
        files = hub.repos[match[1]][commit]
        if match[2] == "revision":
            return self.reply(200, json.dumps({"sha": commit}).encode())
        if match[2] == "tree":
            return self.tree(hub, files)
        if hub.redirect_to:
            return self.reply(302, Location=hub.redirect_to + self.path)
        return self.file(hub, files[unquote(match[4])])

    def tree(self, hub, files):
        at = int(self.path.partition("cursor=")[2] or 0)
        listing = []
        for name, data in sorted(files.items())[at : at + PAGE]:
            item = {"type": "file", "path": name, "size": hub.claims_size or len(data)}
            item["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            listing.append(
                item | ({} if name.endswith(".json") else {"lfs": {"oid": hashlib.sha256(data).hexdigest()}})
            )
        following = f'<{hub.url}{self.path.partition("?")[0]}?recursive=true&cursor={at + PAGE}>; rel="next"'
        return self.reply(200, json.dumps(listing).encode(), **({"Link": following} if at + PAGE < len(files) else {}))

    def file(self, hub, data):
        start, _, end = (self.headers["Range"] or "bytes=0-")[6:].partition("-")
        if int(start) >= len(data):
            return self.reply(416)
        part = (bytes(len(data)) if hub.corrupt else data)[int(start) : int(end or len(data)) + 1]
        hub.flowing.wait()
        hub.sent += len(part[: hub.cut_after])
        return self.reply(206 if self.headers["Range"] else 200, part[: hub.cut_after], **{"Content-Length": len(part)})
