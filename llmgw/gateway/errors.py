"""Error responses in OpenAI's format."""

import json
from typing import Any

from aiohttp import web

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after = status, code, retry_after
        self.final = False  # it may have crashed engines, so a client should not send it again by itself

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status) or ("server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> web.Response:
        headers = {} if self.retry_after is None else {"Retry-After": str(max(1, round(self.retry_after + 0.49)))}
        headers |= {"X-Should-Retry": "false"} if self.final else {}  # which OpenAI's clients obey
        return web.json_response(self.body, status=self.status, headers=headers)

    def event(self) -> bytes:
        return f"data: {json.dumps(self.body)}\n\n".encode()
