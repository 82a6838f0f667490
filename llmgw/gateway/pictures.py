"""Images and meshes, from a ComfyUI replica's workflow."""

import asyncio
import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from llmgw.control.talk import Engine
from llmgw.control.workflows import Order, Unsuited, run_workflow
from llmgw.gateway.errors import ApiError
from llmgw.gateway.metrics import Tally
from llmgw.gateway.routes import SHUNNED_FOR, Exhausted, Lane, Route, Router
from llmgw.model.errors import LlmgwError
from llmgw.transport.link import Refused
from llmgw.transport.pipe import Unreachable

TIMEOUT = 1800.0
_threads = ThreadPoolExecutor(256, "workflow")


class Wish(msgspec.Struct):
    prompt: str | None = None
    image: str | None = None  # base64, or a data: URL
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=10)] | None = None
    response_format: Literal["b64_json"] | None = None


async def generate(router: Router, lane: Lane, body: bytes, output: str, tally: Tally) -> web.Response:
    try:
        wish = msgspec.json.decode(body, type=Wish)
        image = ("input.png", base64.b64decode(wish.image.rpartition(",")[2], validate=True)) if wish.image else None
    except (msgspec.MsgspecError, ValueError) as error:
        raise ApiError(400, "invalid_request", f"{error}; an image is base64, and so is the answer") from None
    seeds = [None if wish.seed is None else wish.seed + number for number in range(wish.n or 1)]
    orders = [Order(wish.prompt, image, seed, output) for seed in seeds]
    tried: list[Route] = []
    failure = ""
    while len(tried) < 3:
        try:
            route = await router.acquire(lane, None, None, tried, len(body), tally)
        except Exhausted:
            break
        left = threading.Event()
        try:
            data = await asyncio.get_running_loop().run_in_executor(_threads, _run, route, orders, left)
            return web.json_response({"created": int(time.time()), "data": data})
        except (Unreachable, Refused) as error:
            failure, route.shunned_until = f"{route.id}: {error}", time.monotonic() + SHUNNED_FOR
            tried.append(route)
        except LlmgwError as error:
            raise ApiError(400 if isinstance(error, Unsuited) else 500, "workflow_failed", str(error)) from None
        finally:
            left.set()
            router.release(lane, route)
    raise ApiError(502, "replica_failed", f"no replica of {lane.model} answered; the last was {failure}", 1)


def _run(route: Route, orders: list[Order], left: threading.Event) -> list[dict[str, Any]]:
    engine = Engine(route.member, route.id, route.view["profile"], {})
    return [
        {"b64_json": base64.b64encode(b"".join(content)).decode(), "filename": name}
        for order in orders
        for name, content in run_workflow(engine, order, TIMEOUT, left)
    ]
