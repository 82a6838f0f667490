"""Error responses, in OpenAI's format or, on its routes, in Anthropic's."""

import json
from typing import Any

from aiohttp import web

from llmgw.engines.api import ANTHROPIC_ROUTES, PAST_CONTEXT

TOO_LONG = "context_length_exceeded"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_TYPES, 404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(status, code, message, retry_after)  # so that it can pass between processes
        self.status, self.code, self.message, self.retry_after = status, code, message, retry_after
        self.final = False  # a client should not send it again by itself
        self.type: str | None = None  # these two are an engine's own
        self.param: str | None = None

    def __str__(self) -> str:
        return self.message

    def body(self, path: str) -> dict[str, Any]:
        if path not in ANTHROPIC_ROUTES:
            usual = _TYPES.get(self.status) or ("server_error" if self.status >= 500 else "invalid_request_error")
            return {
                "error": {"message": self.message, "type": self.type or usual, "param": self.param, "code": self.code}
            }
        kind = _ANTHROPIC_TYPES.get(self.status) or ("api_error" if self.status >= 500 else "invalid_request_error")
        # Anthropic's errors have no code, so its clients know this one by its first words.
        message = f"prompt is too long: {self.message}" if self.code == TOO_LONG else self.message
        return {"type": "error", "error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> web.Response:
        headers = {} if self.retry_after is None else {"Retry-After": str(max(1, round(self.retry_after + 0.49)))}
        headers |= {"X-Should-Retry": "false"} if self.final else {}  # which the official clients obey
        return web.json_response(self.body(path), status=self.status, headers=headers)

    def event(self, path: str) -> bytes:
        name = "event: error\n" if path in ANTHROPIC_ROUTES else ""
        return f"{name}data: {json.dumps(self.body(path))}\n\n".encode()


def engine_error(status: int, body: bytes) -> ApiError:
    """Passes on the engine's message. A missing route means that the engine was not started for such requests."""
    detail = _detail(body)
    message = str(detail.get("message") or detail.get("detail") or body[:2000].decode(errors="replace"))
    if status in (404, 405, 501):
        return ApiError(400, "not_supported", f"the model's engine does not serve this request: {message}")
    if 400 <= status < 500 and PAST_CONTEXT.search(f"{detail.get('code')} {detail.get('type')} {message[:500]}"):
        error = ApiError(400, TOO_LONG, message)
    else:
        error = ApiError(status if status >= 400 else 502, "engine_error", message)
    error.type, error.param = (
        value if isinstance(value := detail.get(key), str) else None for key in ("type", "param")
    )
    return error


def _detail(body: bytes) -> dict[str, Any]:
    try:
        whole = json.loads(body)
        detail = whole.get("error", whole)
    except (ValueError, AttributeError, RecursionError):
        return {}
    return detail if isinstance(detail, dict) else {"message": detail}
