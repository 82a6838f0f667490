"""A request in the form of OpenAI's Images API, as one for a workflow."""

import base64
import re
from collections import Counter
from typing import Any

from llmgw.engines.workflows import MAX_SEED, Picture, UnsupportedRequest, Value, WorkflowRequest, value_fields
from llmgw.gateway.payload import Payload
from llmgw.model.desired import Workflow

MAX_RUNS = 10
# OpenAI's fields that mean nothing to a workflow, unless it has inputs of these names.
_IF_IT_HAS = ("quality", "style", "user", "background", "moderation", "partial_images", "input_fidelity")
_FORMATS = {"png": (".png",), "jpeg": (".jpeg", ".jpg"), "webp": (".webp",)}


class ImageRequest:
    """What can be checked without a workflow is checked at once, so that a mistake wakes no model."""

    def __init__(self, payload: Payload, is_edit: bool) -> None:
        try:
            fields = [(name.removesuffix("[]"), value) for name, value in payload.fields() if value is not None]
        except (ValueError, RecursionError) as error:
            raise UnsupportedRequest(f"the body cannot be read: {type(error).__name__}") from None
        lists = (value if isinstance(value, list) else [value] for name, value in fields if name in ("image", "images"))
        self._pictures = [_picture("image", each) for values in lists for each in values if each != ""]
        if is_edit and not self._pictures:
            raise UnsupportedRequest("an edit needs a picture in image", "image")
        given = {name: value for name, value in fields if name not in ("model", "image", "images")}
        for name, times in Counter(name for name, _ in fields if name in given).most_common(1):
            if times > 1:
                raise UnsupportedRequest(f"{name[:60]} is there twice", name[:60])
        self._mask = _picture("mask", given.pop("mask")) if "mask" in given else None
        for name in (name for name, value in given.items() if not isinstance(value, Value)):
            raise UnsupportedRequest(f"{name[:60]} must be text, a number, true or false", name[:60])
        if not isinstance(given.get("prompt", ""), str):
            raise UnsupportedRequest("prompt must be text", "prompt")
        if given.pop("response_format", "b64_json") != "b64_json":
            raise UnsupportedRequest("response_format must be b64_json", "response_format")
        self._runs = _whole("n", given.pop("n", 1), 1, MAX_RUNS)
        if "seed" in given:
            given["seed"] = _whole("seed", given["seed"], 0, MAX_SEED)
        self._optional = (*_IF_IT_HAS, *["prompt"] * is_edit)  # OpenAI's clients always send a prompt with an edit
        self._given: dict[str, Value] = given

    def for_workflow(self, workflow: Workflow) -> tuple[WorkflowRequest, list[str]]:
        """With the fields that it ignores."""
        values, known = dict(self._given), value_fields(workflow)
        ignored = [name for name in self._optional if name not in known and values.pop(name, None) is not None]
        if str(values.pop("stream", False)).lower() != "false":
            ignored.append("stream")
        if (size := values.pop("size", "auto")) != "auto":
            if not {"width", "height"}.issubset(known) or values.keys() & {"width", "height"}:
                ignored.append("size")
            elif sides := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", str(size)):
                values |= {"width": int(sides[1]), "height": int(sides[2])}
            else:
                raise UnsupportedRequest("size must be WIDTHxHEIGHT, as in 1024x768, or auto", "size")
        wanted, quality, convert = values.pop("output_format", None), values.pop("output_compression", None), None
        if wanted in ("jpeg", "webp") and workflow.output == "images":
            convert = str(wanted), _whole("output_compression", 100 if quality is None else quality, 0, 100)
        elif quality is not None:
            ignored.append("output_compression")
        mask = self._mask if "mask" in workflow.inputs else None
        ignored += ["mask"] * (mask is not self._mask)
        return WorkflowRequest(values, self._pictures, mask, self._runs, convert), ignored

    def ignored_by(self, names: list[str]) -> list[str]:
        """What the names of the files show to have been ignored."""
        wanted = str(self._given.get("output_format", ""))
        is_met = not wanted or all(name.endswith(_FORMATS.get(wanted, f".{wanted}")) for name in names)
        return [] if is_met else ["output_format"]

    def field_of(self, error: UnsupportedRequest) -> str | None:
        """As the client named it."""
        return "size" if error.field in ("width", "height") and error.field not in self._given else error.field


def _whole(name: str, value: object, least: int, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,20}", str(value)) and least <= int(str(value)) <= most):
        raise UnsupportedRequest(f"{name} must be a whole number from {least} to {most}", name)
    return int(str(value))


def _picture(name: str, value: Any) -> Picture:
    """A file of a form, base64 or a data: URL. In OpenAI's JSON that is under `image_url`."""
    if isinstance(value, Picture):
        return value
    try:
        head, _, data = (value["image_url"] if isinstance(value, dict) else value).rpartition(",")
        kind = re.match(r"data:\w+/(\w+)", head)
        return Picture(f"{name}.{kind[1] if kind else 'png'}", base64.b64decode("".join(data.split()), validate=True))
    except (KeyError, AttributeError, ValueError):
        raise UnsupportedRequest(f"{name} must be a file of a form, base64 or a data: URL", name) from None
