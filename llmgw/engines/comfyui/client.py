"""Runs a request through ComfyUI's HTTP API, and leaves nothing of it on the node."""

import base64
import binascii
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlencode

from llmgw.engines.comfyui.graph import Graph, filled, refusal, typed, uncached
from llmgw.engines.workflows import (
    MAX_SEED,
    Attempt,
    BadStatus,
    Client,
    Output,
    Outputs,
    Picture,
    UnsupportedRequest,
    WorkflowRequest,
    picture_targets,
    require_supported,
)
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError

LONGEST_POLL, INTERRUPT_TIMEOUT = 0.25, 10.0
_KEYS = {"images": ("images",), "meshes": ("3d",), "audio": ("audio",), "video": ("images", "gifs", "video", "videos")}
_SUFFIXES = {b"glTF": ".glb", b"\x89PNG": ".png", b"fLaC": ".flac"}
_FOLDERS = {"output": "output", "temp": "temp/temp"}  # ComfyUI adds one to the temp folder that it is given
_STILLS = (".png", ".jpg", ".jpeg")
_UPLOADS = "llmgw-upload-"
_LEFT_BEHIND = (f"input/{_UPLOADS}", "output/", "temp/")  # as by a gateway that was killed


class Job:
    def __init__(self, client: Client, workflow: Workflow, request: WorkflowRequest, attempt: Attempt) -> None:
        self._client, self._workflow, self._request, self._attempt = client, workflow, request, attempt
        self._token = secrets.token_hex(12)
        self._fields: dict[str, str] = {}  # by input, the request's field that sets it
        self._prompts: list[str] = []
        self._unfinished: str | None = None
        self._files: list[str] = []

    def outputs(self) -> Outputs:
        workflow, request = self._workflow, self._request
        require_supported(workflow, request)
        self._fields = {target: field for field in request.values for target in workflow.targets(field)}
        values = {at: typed(workflow, field, at, request.values[field]) for at, field in self._fields.items()}
        first = values.get(next(iter(workflow.targets("seed")), ""))
        try:
            values |= self._upload_pictures()
            for number in range(request.runs):
                seed = (first + number) % (MAX_SEED + 1) if isinstance(first, int) else secrets.randbelow(2**32)
                graph = filled(workflow, values | dict.fromkeys(workflow.targets("seed"), seed))
                made = self._await(self._submit(uncached(graph, f"{self._token}-{number}")))
                for name, content in self._results(made):
                    yield Output(name, content, seed if "seed" in workflow.inputs else None)
        finally:
            with suppress(LlmgwError):  # the replica may be gone, and its files then go with it
                self._clean_up()

    def _upload_pictures(self) -> dict[str, str]:
        request, names = self._request, dict[str, str]()
        pictures = [("image", *pair) for pair in zip(request.pictures, picture_targets(self._workflow), strict=False)]
        pictures += [("mask", request.mask, self._workflow.targets("mask"))] if request.mask else []
        for field, picture, targets in pictures:
            names |= dict.fromkeys(targets, self._upload(picture))
            self._fields |= dict.fromkeys(targets, field)
        return names

    def _upload(self, picture: Picture) -> str:
        """Under a new name, since ComfyUI hashes every file whose name an upload could have had."""
        suffix = "".join(
            letter for letter in PurePosixPath(picture.name).suffix if letter.isascii() and letter.isalnum()
        )
        name, boundary = f"{_UPLOADS}{self._token}-{len(self._files)}.{suffix[:10] or 'png'}", secrets.token_hex(16)
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="{name}"\r\n\r\n'
        body = head.encode() + picture.content + f"\r\n--{boundary}--\r\n".encode()
        self._files.append(f"input/{name}")
        list(self._client.request("POST", "/upload/image", body, f"multipart/form-data; boundary={boundary}"))
        return name

    def _submit(self, graph: Graph) -> str:
        """Without a client id, some releases leave the outputs of cached nodes out of the history."""
        try:
            answer = self._client.json("POST", "/prompt", {"prompt": graph, "client_id": self._token})
        except BadStatus as error:
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                raise refusal(self._workflow, json.loads(error.body), self._fields) from None
            raise
        self._prompts.append(id := str(answer["prompt_id"]))
        self._unfinished, self._attempt.accepted = id, True
        if answer.get("node_errors"):  # it runs the outputs that are valid, if there are any
            raise refusal(self._workflow, answer, self._fields)
        return id

    def _history(self, id: str) -> dict[str, Any] | None:
        """Its entry, once it has ended."""
        entry: dict[str, Any] | None = self._client.json("GET", f"/history/{quote(id)}").get(id)
        if entry:
            self._unfinished = None
            made = (item for _, item in _items(entry) if _is_file(item) and item["type"] in _FOLDERS)
            self._files += [
                str(PurePosixPath(_FOLDERS[item["type"]], item.get("subfolder", ""), item["filename"])) for item in made
            ]
        return entry

    def _await(self, id: str) -> dict[str, Any]:
        began, attempt = time.monotonic(), self._attempt
        while not (entry := self._history(id)):
            if (waited := time.monotonic() - began) > attempt.timeout:
                raise LlmgwError(f"the workflow has not ended after {attempt.timeout:g}s, and is cancelled")
            if attempt.cancelled.wait(min(0.01 + waited / 10, LONGEST_POLL)):
                raise LlmgwError("the workflow was cancelled, since its client has left")
        status = entry.get("status") or {}
        if status.get("status_str") == "error":
            raise self._failure(next((data for event, data in status["messages"] if event == "execution_error"), {}))
        return entry

    def _failure(self, details: dict[str, Any]) -> LlmgwError:
        if not details:
            return LlmgwError("the workflow failed: it was interrupted")
        cause = details["exception_message"].strip()
        for target, field in self._fields.items():
            is_loader = field in ("image", "mask") and target.partition(".")[0] == details["node_id"]
            if is_loader and details["node_type"].startswith("Load"):
                return UnsupportedRequest(f"the {field} cannot be read: {details.get('exception_type', cause)}", field)
        return LlmgwError(f"the workflow failed in node {details['node_id']} ({details['node_type']}): {cause}")

    def _results(self, entry: dict[str, Any]) -> Iterator[tuple[str, Iterator[bytes]]]:
        workflow = self._workflow
        keys = (workflow.output_key,) if workflow.output_key else _KEYS[workflow.output]
        made = [item for key, item in _items(entry) if key in keys and (_is_file(item) or isinstance(item, str))]
        if workflow.output == "video":  # ComfyUI reports it under the same key as any frames that were saved too
            made = [item for item in made if not (_is_file(item) and item["filename"].endswith(_STILLS))] or made
        # Previews count only if there is nothing else.
        if not (saved := [item for item in made if isinstance(item, str) or item["type"] == "output"] or made):
            found = ", ".join(sorted({key for key, _ in _items(entry)}))
            hint = (
                f"its nodes reported {found}, and comfyui.output_key names the result"
                if found
                else "no node reported any"
            )
            raise LlmgwError(f"the workflow ran, and saved no {workflow.output} under {' or '.join(keys)}; {hint}")
        return map(self._fetch, saved)

    def _fetch(self, item: Any) -> tuple[str, Iterator[bytes]]:
        if isinstance(item, str):
            try:
                content = base64.b64decode(item.rpartition(",")[2], validate=True)
            except (binascii.Error, ValueError):
                raise LlmgwError(f"the workflow's result is neither a file nor base64: {item[:100]}") from None
            return f"output{_SUFFIXES.get(content[:4], '')}", iter([content])
        name = PurePosixPath(PurePosixPath(item["filename"]).name.lstrip(".") or "output")
        query = {key: item.get(key, "") for key in ("filename", "subfolder", "type")}
        if (convert := self._request.convert) and name.suffix == ".png":
            name, query["preview"] = name.with_suffix(f".{convert[0]}"), f"{convert[0]};{convert[1]}"
        return str(name), self._client.request("GET", f"/view?{urlencode(query)}")

    def _clean_up(self) -> None:
        if id := self._unfinished:
            self._post("/queue", {"delete": [id]})
            # An earlier release interrupts whichever workflow runs, so this is sent only while that is this one.
            if any(entry[1] == id for entry in self._client.json("GET", "/queue")["queue_running"]):
                self._post("/interrupt", {"prompt_id": id})
                deadline = time.monotonic() + INTERRUPT_TIMEOUT
                while not self._history(id) and time.monotonic() < deadline:
                    time.sleep(LONGEST_POLL)
            else:
                self._history(id)
        if self._prompts:
            self._post("/history", {"delete": self._prompts})
        self._client.discard(self._files, _LEFT_BEHIND)

    def _post(self, path: str, body: object) -> None:
        list(self._client.request("POST", path, json.dumps(body).encode()))


def _items(entry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for output in (entry.get("outputs") or {}).values():
        for key, items in output.items():
            yield from ((key, item) for item in (items if isinstance(items, list) else [items]))


def _is_file(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("filename"), str) and "type" in item
