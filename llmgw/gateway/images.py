"""Images and meshes, from a replica's workflow."""

import asyncio
import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from llmgw.control.engine_client import EngineClient
from llmgw.control.workflows import run_workflow
from llmgw.engines.workflows import UnsupportedRequest, WorkflowRequest
from llmgw.gateway.call import SERVED_BY, Call
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.pool import AllReplicasFailed, Claim, ModelPool
from llmgw.gateway.routes import Route
from llmgw.gateway.routing import AVOIDED_FOR, Router
from llmgw.model.errors import LlmgwError
from llmgw.transport.link import Refused
from llmgw.transport.pipe import Unreachable

TIMEOUT = 1800.0
_threads = ThreadPoolExecutor(256, "workflow")


class ImageRequest(msgspec.Struct):
    prompt: str | None = None
    image: str | None = None  # base64, or a data: URL
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=10)] | None = None
    response_format: Literal["b64_json"] | None = None


async def generate(router: Router, call: Call, pool: ModelPool, output: str, counters: Counters) -> web.Response:
    body = call.payload.body
    try:
        request = msgspec.json.decode(body, type=ImageRequest)
        image = (
            ("input.png", base64.b64decode(request.image.rpartition(",")[2], validate=True)) if request.image else None
        )
    except (msgspec.MsgspecError, ValueError) as error:
        raise ApiError(400, "invalid_request", f"{error}; an image is base64, and so is the answer") from None
    seeds = [None if request.seed is None else request.seed + number for number in range(request.n or 1)]
    runs = [WorkflowRequest(request.prompt, image, seed, output) for seed in seeds]
    tried: list[Route] = []
    failure = ""
    while len(tried) < 3:
        claim = Claim(call.team, None, None, tried or pool.shunned(call.requested), len(body))
        try:
            route = await router.acquire(pool, claim, counters, call.record)
        except AllReplicasFailed:
            break
        cancelled = threading.Event()
        try:
            data = await asyncio.get_running_loop().run_in_executor(_threads, _run, route, runs, cancelled)
            pool.soak.note(tried, route)
            call.record.served_by, call.record.replica = pool.model, route.id
            return web.json_response({"created": int(time.time()), "data": data}, headers={SERVED_BY: pool.model})
        except (Unreachable, Refused) as error:
            failure = f"{route.id}: {error}"
            route.avoid(AVOIDED_FOR)
            tried.append(route)
        except UnsupportedRequest as error:
            raise ApiError(400, "workflow_failed", str(error)) from None
        except LlmgwError as error:
            route.fault = "its workflow fails"
            pool.soak.note([*tried, route], None)
            raise ApiError(500, "workflow_failed", str(error)) from None
        finally:
            cancelled.set()
            router.release(pool, route, claim.team)
    raise ApiError(502, "replica_failed", f"no replica of {pool.model} answered; the last was {failure}", 1)


def _run(route: Route, runs: list[WorkflowRequest], cancelled: threading.Event) -> list[dict[str, Any]]:
    engine = EngineClient(route.session, route.view)
    return [
        {"b64_json": base64.b64encode(b"".join(content)).decode(), "filename": name}
        for run in runs
        for name, content in run_workflow(engine, run, TIMEOUT, cancelled)
    ]
