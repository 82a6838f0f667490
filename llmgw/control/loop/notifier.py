"""Posts the controller's notifications to a URL."""

import json
import logging
import queue
import threading
import time
import urllib.request
from contextlib import suppress

from llmgw.model.text import iso

_QUEUED = 200

log = logging.getLogger("llmgw")


class Notifier:
    """Posts from a thread of its own, and drops what it cannot deliver. The URL is a secret, and is never logged."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._queue: queue.Queue[dict[str, object]] = queue.Queue(_QUEUED)
        threading.Thread(target=self._deliver, daemon=True).start()

    def send(self, cluster: str, event: str, message: str, **fields: object) -> None:
        text = f"llmgw {cluster}: {message}".replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        head = {"format": 1, "event": event, "cluster": cluster, "time": iso(time.time())}
        with suppress(queue.Full):
            self._queue.put_nowait({**head, **fields, "message": message, "text": text})

    def _deliver(self) -> None:
        while body := self._queue.get():
            for pause in 1, 5, 0:
                try:
                    request = urllib.request.Request(
                        self._url, json.dumps(body).encode(), {"Content-Type": "application/json"}
                    )
                    urllib.request.urlopen(request, timeout=10).close()
                    break
                except Exception as error:
                    log.warning("a notification was not delivered (%s)", getattr(error, "code", type(error).__name__))
                    time.sleep(pause)
