"""Images, meshes, audio and video, from a replica's workflow."""

import asyncio
import base64
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from llmgw.control.engine_client import EngineClient
from llmgw.control.workflows import workflow_of
from llmgw.engines.workflows import Attempt, UnsupportedRequest, WorkflowEngine
from llmgw.gateway.call import SERVED_BY, Call
from llmgw.gateway.counters import Counters
from llmgw.gateway.errors import ApiError
from llmgw.gateway.image_request import ImageRequest
from llmgw.gateway.pool import AllReplicasFailed, Claim, ModelPool
from llmgw.gateway.routes import Route
from llmgw.gateway.routing import AVOIDED_FOR, Router
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError
from llmgw.transport.link import Refused
from llmgw.transport.pipe import Unreachable

TIMEOUT, MAX_TRIES = 1800.0, 3
_threads = ThreadPoolExecutor(256, "workflow")
_workflows: WeakKeyDictionary[Route, tuple[WorkflowEngine, Workflow]] = WeakKeyDictionary()


async def generate(router: Router, call: Call, pool: ModelPool, output: str, counters: Counters) -> web.Response:
    """A request that an engine has accepted goes to no other, since it may be what has crashed that engine."""
    try:
        request = ImageRequest(call.payload, is_edit=call.request.path.endswith("/edits"))
    except UnsupportedRequest as error:
        raise _mistake("invalid_request", error, error.field) from None
    tried: list[Route] = []
    failure = ""
    while len(tried) < MAX_TRIES:
        ruled_out = tried or pool.shunned(call.requested)
        claim = Claim(call.team, None, None, ruled_out, len(call.payload.body), outwaits_others=True)
        try:
            route = await router.acquire(pool, claim, counters, call.record)
        except AllReplicasFailed:
            break
        attempt = Attempt(TIMEOUT)
        try:
            answer = await asyncio.get_running_loop().run_in_executor(_threads, _run, route, request, output, attempt)
            pool.soak.note(tried, route)
            call.record.served_by, call.record.replica = pool.model, route.id
            return web.json_response({"created": int(time.time()), **answer}, headers={SERVED_BY: pool.model})
        except (Unreachable, Refused) as error:
            failure = f"{route.id}: {error}"
            route.avoid(AVOIDED_FOR)
            tried.append(route)
            if attempt.accepted:
                pool.soak.note([each for each in tried if not each.withdrawn], None)
                raise _final(502, "replica_failed", f"a replica failed while it ran this request: {failure}") from None
        except UnsupportedRequest as error:
            raise _mistake("workflow_failed", error, request.field_of(error)) from None
        except LlmgwError as error:
            route.fault = "its workflow fails"
            pool.soak.note([*tried, route], None)
            raise _final(500, "workflow_failed", str(error)) from None
        finally:
            attempt.cancelled.set()
            router.release(pool, route, claim.team)
    raise ApiError(502, "replica_failed", f"no replica of {pool.model} answered; the last was {failure}", 1)


def _mistake(code: str, cause: UnsupportedRequest, field: str | None) -> ApiError:
    error = ApiError(400, code, str(cause))
    error.param = field
    return error


def _final(status: int, code: str, message: str) -> ApiError:
    error = ApiError(status, code, message)
    error.final = True
    return error


def _run(route: Route, asked: ImageRequest, output: str, attempt: Attempt) -> dict[str, Any]:
    client = EngineClient(route.session, route.view)
    engine, workflow = _workflows.get(route) or _workflows.setdefault(route, workflow_of(client))
    if output != workflow.output:
        raise UnsupportedRequest(f"the workflow makes {workflow.output}, and not {output}", "model")
    request, ignored = asked.for_workflow(workflow)
    with closing(engine.run(client, workflow, request, attempt)) as outputs:
        data: list[dict[str, Any]] = [
            {"b64_json": base64.b64encode(b"".join(content)).decode(), "filename": name, "seed": seed}
            for name, content, seed in outputs
        ]
    return {"data": data, "ignored": sorted([*ignored, *asked.ignored_by([each["filename"] for each in data])])}
