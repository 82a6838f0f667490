"""Names in Linux's abstract socket namespace, of which claims.py lists the uses."""

from __future__ import annotations

import os
import socket
import struct
from pathlib import Path


def take(name: str) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        claim.bind(f"\0llmgw:{name}")
    except OSError:
        claim.close()
        return None
    return claim


def held(prefix: str) -> list[str]:
    table = Path("/proc/net/unix").read_bytes().decode("ascii", "replace")
    return [prefix + rest.partition("\n")[0] for rest in table.split(f" @llmgw:{prefix}")[1:]]


def unique() -> str:
    return os.urandom(4).hex()


def is_own(connection: socket.socket) -> bool:
    """Whether the other end is this user's. Any user can bind or connect to any name."""
    credentials = struct.Struct("3I")
    _pid, uid, _gid = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(uid == os.geteuid())
