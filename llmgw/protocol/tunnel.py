"""The frames of a tunnel, which carries all of a gateway's connections to one node's engines over one pipe.

A frame is a header, and for DATA and CLOSE a payload. Each side may send only as much DATA on a channel as the other
has given it credit for, so a slow reader holds back its own channel and no other.
"""

import struct

HEADER = struct.Struct("!BII")  # the kind, the channel, and a value
DATA = 0  # the value is the payload's length
CLOSE = 1  # likewise. The payload says what went wrong, and is empty after an orderly end
OPEN = 2  # from the gateway, the value is a port on the node's loopback. The node answers with OPEN, or with CLOSE
CREDIT = 3  # the value is how many more bytes may be sent
PING = 4  # the node answers with the same

ANSWER_WINDOW, REQUEST_WINDOW = 2**17, 2**20  # the credit that a channel begins with


def pack(kind: int, channel: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, channel, len(payload)) + payload


def unpack(data: bytes) -> tuple[list[tuple[int, int, int, bytes]], bytes]:
    """Each whole frame as its kind, channel, value and payload, and the bytes that are left."""
    frames, at, size = [], 0, len(data)
    while (start := at + HEADER.size) <= size:
        kind, channel, value = HEADER.unpack_from(data, at)
        end = start + value if kind <= CLOSE else start
        if end > size:
            break
        frames.append((kind, channel, value, data[start:end]))
        at = end
    return frames, data[at:]
