"""Runs a workflow through ComfyUI's HTTP API."""

import copy
import json
import secrets
import time
from pathlib import PurePosixPath
from threading import Event
from typing import Any
from urllib.parse import quote, urlencode

from llmgw.engines.workflows import Client, Outputs, UnsupportedRequest, WorkflowRequest
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError

POLL_EVERY = 0.25
_OUTPUT_KEYS = {"images": "images", "meshes": "3d"}


def filled(workflow: Workflow, values: dict[str, Any]) -> dict[str, Any]:
    graph = copy.deepcopy(dict(workflow.graph))
    for field, value in values.items():
        if field not in workflow.inputs:
            raise UnsupportedRequest(
                f"the workflow takes no {field}; name the input that does under comfyui.inputs.{field}"
            )
        node, _, name = workflow.inputs[field].partition(".")
        graph[node]["inputs"][name] = value
    return graph


def run(client: Client, workflow: Workflow, request: WorkflowRequest, timeout: float, cancelled: Event) -> Outputs:
    if request.output not in (None, workflow.output):
        raise UnsupportedRequest(f"the workflow makes {workflow.output}, and not {request.output}")
    values: dict[str, Any] = {"prompt": request.prompt, "image": request.image and "", "seed": request.seed}
    usual = {"seed": secrets.randbelow(2**32), "checkpoint": workflow.checkpoint}
    values = {key: value for key, value in usual.items() if key in workflow.inputs} | {
        k: v for k, v in values.items() if v is not None
    }
    filled(workflow, values)  # refuses before anything is uploaded
    if request.image:
        values["image"] = _upload(client, *request.image)
    queued = client.json("POST", "/prompt", {"prompt": filled(workflow, values)})
    if queued.get("node_errors"):  # with 200 too, when only some outputs are valid
        client.request("POST", "/queue", json.dumps({"delete": [queued["prompt_id"]]}).encode())
        raise LlmgwError(f"ComfyUI refuses the workflow: {_node_errors(queued['node_errors'])}")
    outputs = _await_outputs(client, queued["prompt_id"], timeout, cancelled)
    made = [file for output in outputs.values() for file in output.get(_OUTPUT_KEYS[workflow.output], ())]
    saved = [file for file in made if file["type"] == "output"] or made  # previews only if there is nothing else
    if not saved:
        raise LlmgwError(f"the workflow ran, and saved no {workflow.output}")
    for file in saved:
        query = urlencode({key: file[key] for key in ("filename", "subfolder", "type")})
        yield PurePosixPath(file["filename"]).name.lstrip(".") or "output", client.request("GET", f"/view?{query}")


def _upload(client: Client, name: str, content: bytes) -> str:
    """Returns the name that ComfyUI chose, which may not be the one sent."""
    boundary = secrets.token_hex(16)
    suffix = "".join(letter for letter in PurePosixPath(name).suffix if letter.isascii() and letter.isalnum())
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="input.{suffix or "png"}"\r\n\r\n'
    body = head.encode() + content + f"\r\n--{boundary}--\r\n".encode()
    stored = json.loads(
        b"".join(client.request("POST", "/upload/image", body, f"multipart/form-data; boundary={boundary}"))
    )
    return str(PurePosixPath(stored.get("subfolder", ""), stored["name"]))


def _await_outputs(client: Client, id: str, timeout: float, cancelled: Event) -> dict[str, Any]:
    deadline = time.monotonic() + timeout
    while not (history := client.json("GET", f"/history/{quote(id)}")):
        if time.monotonic() > deadline:
            raise LlmgwError(f"the workflow has not ended after {timeout:g}s; it goes on running on {client.replica}")
        if cancelled.wait(POLL_EVERY):
            _cancel(client, id)
            raise LlmgwError("the workflow was cancelled, since its client has left")
    status = history[id].get("status") or {}
    if status.get("status_str") == "error":
        details: dict[str, Any] = next((data for event, data in status["messages"] if event == "execution_error"), {})
        where = f" in node {details['node_id']} ({details['node_type']})" if details else ""
        raise LlmgwError(
            f"the workflow failed{where}: {details.get('exception_message', 'it was interrupted').strip()}"
        )
    return dict(history[id]["outputs"])


def _cancel(client: Client, id: str) -> None:
    """An interrupt stops whichever workflow is running, so it is sent only while this workflow runs."""
    client.request("POST", "/queue", json.dumps({"delete": [id]}).encode())
    if any(entry[1] == id for entry in client.json("GET", "/queue")["queue_running"]):
        client.request("POST", "/interrupt", json.dumps({"prompt_id": id}).encode())


def _node_errors(errors: dict[str, Any]) -> str:
    return "; ".join(
        f"node {id} ({node['class_type']}): {error['message']}: {error['details']}"
        for id, node in errors.items()
        for error in node["errors"]
    )
