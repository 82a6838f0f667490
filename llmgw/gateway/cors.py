"""Lets the web pages in `gateway.cors` call the API. The fleet page and the metrics are never opened to them."""

import re
from collections.abc import Collection

from aiohttp import web

from llmgw.gateway.call import REQUEST_ID, SERVED_BY
from llmgw.gateway.errors import ApiError

_EXPOSED = f"{REQUEST_ID}, Request-Id, {SERVED_BY}, Retry-After, X-Should-Retry"
_PRINTABLE = re.compile(r"[ -~]{1,2000}")


def headers_for(request: web.BaseRequest, origins: Collection[str]) -> dict[str, str]:
    origin = request.headers.get("Origin", "")
    if (origin in origins or "*" in origins) and _PRINTABLE.fullmatch(origin):
        return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED, "Vary": "Origin"}
    return {"Vary": "Origin"}


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight(request: web.BaseRequest, origins: Collection[str]) -> web.Response:
    """It carries no API key. Any header is allowed, since none reaches an engine."""
    if "Access-Control-Allow-Origin" not in headers_for(request, origins):
        raise ApiError(403, "origin_not_allowed", "this page's origin is not in gateway.cors")
    asked = request.headers.get("Access-Control-Request-Headers", "")
    allowed = {"Access-Control-Allow-Headers": asked} if _PRINTABLE.fullmatch(asked) else {}
    return web.Response(
        status=204, headers={"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600", **allowed}
    )
