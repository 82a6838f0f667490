"""The protocol's framing: one JSON object per line, behind a mark.

Whatever else lands on the stream, such as a login banner, lacks the mark and is passed over. The controller sends
`{id, op, args}`. The agent answers `{id, result}` or `{id, refusal}`, with any number of `{id, chunk}` before, and
pushes `{report}` to a controller that watches.
"""

from __future__ import annotations

import json
from typing import Any

Json = dict[str, Any]

MARK = b"@llmgw "
MAX_FRAME_BYTES = 64 * 2**20


def frame(message: Json) -> bytes:
    # The leading newline ends any noise that lacked its own.
    return b"\n" + MARK + json.dumps(message, separators=(",", ":")).encode() + b"\n"


def unframe(line: bytes) -> Json | None:
    if not line.startswith(MARK):
        return None
    message: Json = json.loads(line[len(MARK) :])
    return message
