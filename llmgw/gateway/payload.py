"""A request's body: JSON, of which only the top level is parsed, or a form with files."""

import json
import re
from collections.abc import Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any, Protocol
from zlib import crc32

import msgspec

from llmgw.engines.api import CHAT, COMPLETIONS
from llmgw.engines.workflows import Picture
from llmgw.gateway.errors import ApiError

MAX_FORM_PARTS = 100
BYTES_PER_TOKEN = 4
JSON = b"application/json"
_AFFINITY_PATHS = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{256,}")
_fields, _text = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode, msgspec.json.Decoder(str).decode
_encode = msgspec.json.Encoder().encode


class Payload(Protocol):
    body: bytes
    content_type: bytes
    model: str  # as the client wrote it
    lacks_usage: bool  # it asks for a stream without token counts, and the gateway may ask for them itself

    def encoded(self, fields: Mapping[str, Any], ask_for_usage: bool) -> bytes:
        """The body, with these fields in place of the client's."""

    def conversation(self) -> int | None:
        """A hash that is the same for every turn, in every gateway."""

    def estimated_tokens(self) -> int: ...

    def fields(self) -> list[tuple[str, Any]]:
        """All of it, parsed. A form's values are text, and its files `Picture`s."""


def parse(path: str, content_type: str, body: bytes) -> Payload:
    is_form = content_type[:19].lower() == "multipart/form-data"
    return _Form(content_type, body) if is_form else _Json(path, body)


class _Json:
    content_type = JSON

    def __init__(self, path: str, body: bytes) -> None:
        self.body, self._path = body, path
        try:
            self._fields = fields = _fields(body)
            self.model = _text(fields["model"])
            is_stream = "stream" in fields and path in (CHAT, COMPLETIONS) and bytes(fields["stream"]) == b"true"
            self._options = is_stream and msgspec.json.decode(fields.get("stream_options") or b"null")
        except (msgspec.MsgspecError, KeyError, RecursionError, UnicodeError) as error:
            cause = f" ({error})" if isinstance(error, msgspec.DecodeError) else ""
            raise ApiError(400, "invalid_request", f'the body must be a JSON object with a "model"{cause}') from None
        options = self._options
        self.lacks_usage = options is None or (isinstance(options, dict) and not options.get("include_usage"))

    def fields(self) -> list[tuple[str, Any]]:
        return list(json.loads(self.body).items())

    def encoded(self, fields: Mapping[str, Any], ask_for_usage: bool) -> bytes:
        usage = {"stream_options": {**(self._options or {}), "include_usage": True}} if ask_for_usage else {}
        return _encode({**self._fields, **fields, **usage})

    def conversation(self) -> int | None:
        """Of the messages before the first answer, or of the prompt's start."""
        fields = self._fields
        if self._path not in _AFFINITY_PATHS:
            return None
        if (messages := fields.get("messages") or fields.get("input")) is not None:
            text = bytes(memoryview(messages)[: 2**14])
            answer = text.find(b'"assistant"')
            return crc32(text[: text.rfind(b"}", 0, answer if answer >= 0 else None)])
        return crc32(memoryview(fields["prompt"])[:256]) if "prompt" in fields else None

    def estimated_tokens(self) -> int:
        """Images and sound are left out, since their size says little about their tokens."""
        return len(_BASE64.sub(b"", self.body) if b"base64" in self.body else self.body) // BYTES_PER_TOKEN


class _Form:
    """All of it but the value of `model` is passed on byte for byte."""

    lacks_usage = False

    def __init__(self, content_type: str, body: bytes) -> None:
        header = Message()
        header["Content-Type"] = content_type
        boundary = header.get_boundary("")
        if not re.fullmatch(r"[\w'()+,./:=? -]{1,200}", boundary, re.ASCII):
            raise ApiError(400, "invalid_request", "the form's Content-Type names no valid boundary")
        self.body, self.content_type = body, f'multipart/form-data; boundary="{boundary}"'.encode()
        self._parts = _parts(body, f"\r\n--{boundary}".encode())
        values = [span for name, _, span in self._parts if name == "model"]
        if len(values) != 1:
            raise ApiError(400, "invalid_request", 'the form must have one field named "model"')
        self._start, self._end = values[0]
        self.model = body[self._start : min(self._end, self._start + 1000)].decode(errors="replace")

    def fields(self) -> list[tuple[str, Any]]:
        values = ((str(name), file, self.body[start:end]) for name, file, (start, end) in self._parts)
        return [(name, data.decode() if file is None else Picture(file, data)) for name, file, data in values]

    def encoded(self, fields: Mapping[str, Any], ask_for_usage: bool) -> bytes:
        whole = memoryview(self.body)
        return b"".join([whole[: self._start], fields["model"].encode(), whole[self._end :]])

    def conversation(self) -> None:
        return None

    def estimated_tokens(self) -> int:
        return 0


def _parts(body: bytes, delimiter: bytes) -> list[tuple[object, str | None, tuple[int, int]]]:
    """Each part's name, its file's, and where its value is. The `email` package would copy every file by lines."""
    parts: list[tuple[object, str | None, tuple[int, int]]] = []
    at = body.find(delimiter[2:]) + len(delimiter)
    while (end := body.find(delimiter, at)) >= 0 and (gap := body.find(b"\r\n\r\n", at, min(end, at + 2**13))) >= 0:
        if len(parts) == MAX_FORM_PARTS:
            raise ApiError(400, "invalid_request", f"the form has more than {MAX_FORM_PARTS} parts")
        head = BytesHeaderParser().parsebytes(body[at:gap])
        parts.append((head.get_param("name", header="Content-Disposition"), head.get_filename(), (gap + 4, end)))
        at = end + len(delimiter) + 2
    if body[at - 2 : at] != b"--":
        raise ApiError(400, "invalid_request", "the form is malformed, or cut short")
    return parts
