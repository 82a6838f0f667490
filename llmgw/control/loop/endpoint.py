"""The controller's own small HTTP server: health, metrics, and the webhook that wakes it."""

import hmac
import json
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from llmgw.control.loop.monitor import Monitor

MAX_BODY_BYTES = 25 * 2**20  # the most that GitHub sends
MAX_CONNECTIONS = 32


class Endpoint(ThreadingHTTPServer):
    def __init__(
        self,
        address: tuple[str, int],
        monitor: Monitor,
        healthy: Callable[[], bool],
        wake: Callable[[], None],
        secret: str,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, _Handler)
        self.monitor, self.healthy, self.wake, self.secret = monitor, healthy, wake, secret.encode()
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        threading.Thread(target=self.serve_forever, args=(60,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the client has gone
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, status: int, body: bytes = b"", kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, generate_latest(self.server.monitor.metrics.registry), CONTENT_TYPE_LATEST)
        elif path == "/healthz":
            healthy = self.server.healthy()
            body = json.dumps({"healthy": healthy, "role": self.server.monitor.state})
            self._answer(200 if healthy else 503, body.encode(), "application/json")
        else:
            self._answer(404)

    def do_POST(self) -> None:
        """The body is used only to check the signature. A webhook can do nothing but bring the next fetch forward."""
        length, secret = self.headers.get("Content-Length", "0"), self.server.secret
        if self.path.partition("?")[0] != "/webhook" or not secret:
            return self._answer(404)
        if not length.isdecimal() or len(length) > 12 or int(length) > MAX_BODY_BYTES:
            return self._answer(413)
        signature, left = hmac.new(secret, digestmod="sha256"), int(length)
        while left and (data := self.rfile.read(min(left, 2**16))):
            signature.update(data)
            left -= len(data)
        proofs = {
            "X-Hub-Signature-256": f"sha256={signature.hexdigest()}".encode(),
            "X-Gitlab-Token": secret,
            "Authorization": b"Bearer " + secret,
        }
        if not any(
            hmac.compare_digest(self.headers.get(name, "").encode("latin-1", "replace"), proof)
            for name, proof in proofs.items()
        ):
            return self._answer(403)
        self.server.wake()
        return self._answer(202)
