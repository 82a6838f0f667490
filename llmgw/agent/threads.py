"""Work that goes on beside a process's main thread, and does not keep the process alive."""

from __future__ import annotations

import threading
from typing import Callable


def background(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
