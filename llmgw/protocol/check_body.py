"""The bytes in which a check travels to an engine."""

from __future__ import annotations

import io
import json
import os
import wave
from collections.abc import Mapping
from typing import Any

from llmgw.protocol.readiness import EngineCheck


def encoded(check: EngineCheck, addressing: Mapping[str, Any]) -> tuple[bytes, str]:
    """The body and its content type. `addressing` has the fields that name the model."""
    fields = {**(check["body"] or {}), **addressing}
    return _form_with_audio(fields) if check.get("audio") else (json.dumps(fields).encode(), "application/json")


def _form_with_audio(fields: Mapping[str, Any]) -> tuple[bytes, str]:
    sound, boundary = io.BytesIO(), os.urandom(16).hex()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 16000))
    head = f"--{boundary}\r\nContent-Disposition: form-data; name="
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    form = "".join(f'{head}"{name}"\r\n\r\n{text}\r\n' for name, text in texts.items())
    form += f'{head}"file"; filename="silence.wav"\r\nContent-Type: audio/wav\r\n\r\n'
    body = form.encode() + sound.getvalue() + f"\r\n--{boundary}--\r\n".encode()
    return body, f"multipart/form-data; boundary={boundary}"
