"""A workflow's graph with a request's values in it, and ComfyUI's objections to that."""

import copy
import json
import math
from collections.abc import Mapping
from typing import Any

from llmgw.engines.workflows import MAX_SEED, PICTURE_FIELDS, UnsupportedRequest, Value
from llmgw.model.desired import Workflow
from llmgw.model.errors import LlmgwError

Graph = dict[str, Any]


def filled(workflow: Workflow, values: Mapping[str, Any]) -> Graph:
    """`values` are by input."""
    graph = copy.deepcopy(dict(workflow.graph))
    for target, value in {**values, **dict.fromkeys(workflow.targets("checkpoint"), workflow.checkpoint)}.items():
        node, _, name = target.partition(".")
        graph[node]["inputs"][name] = value
    return graph


def typed(workflow: Workflow, field: str, target: str, value: Value) -> Value:
    """As the type that the workflow has there. A form has only text, and ComfyUI takes "false" for true."""
    node, _, name = target.partition(".")
    usual = 0 if field == "seed" else workflow.graph[node]["inputs"][name]
    if isinstance(usual, str):
        return value if isinstance(value, str) else json.dumps(value)
    if not isinstance(usual, int | float):
        return value
    try:
        parsed = json.loads(value.lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if field == "seed" and not (type(parsed) is int and 0 <= parsed <= MAX_SEED):
        raise UnsupportedRequest(f"seed must be a whole number from 0 to {MAX_SEED}", field)
    if isinstance(usual, bool) and not isinstance(parsed, bool):
        raise UnsupportedRequest(f"{field} must be true or false", field)
    if not isinstance(parsed, int | float) or not abs(parsed) < math.inf:
        raise UnsupportedRequest(f"{field} must be a number", field)
    return parsed


def uncached(graph: Graph, token: str) -> Graph:
    """For a repeated request, ComfyUI would name the files of the earlier one, which are deleted.

    An input that a node does not know is ignored, and yet counts as a change. The nodes before these stay cached.
    """
    links = (value for node in graph.values() for value in node["inputs"].values() if isinstance(value, list))
    read = {str(link[0]) for link in links if link}
    for id, node in graph.items():
        if id not in read or "filename_prefix" in node["inputs"]:
            node["inputs"]["llmgw_run"] = token
    return graph


def refusal(workflow: Workflow, answer: Mapping[str, Any], given: Mapping[str, str]) -> LlmgwError:
    """`given` has the field of each input that the request has set. An objection to those is the client's to mend."""
    pictures = {target: "image" for field in PICTURE_FIELDS for target in workflow.targets(field)}
    pictures |= dict.fromkeys(workflow.targets("mask"), "mask")
    causes = []
    for id, node in (answer.get("node_errors") or {}).items():
        for error in node["errors"]:
            target = f"{id}.{(error.get('extra_info') or {}).get('input_name')}"
            if target in given:
                return UnsupportedRequest(
                    f"the workflow refuses this {given[target]}: {error['message']}", given[target]
                )
            if target in pictures:
                several = len(workflow.targets("images")) if pictures[target] == "image" else 0
                wanted = f"{several} pictures in image" if several > 1 else f"a picture in {pictures[target]}"
                return UnsupportedRequest(f"the workflow needs {wanted}", pictures[target])
            causes.append(f"node {id} ({node['class_type']}): {error['message']}: {error['details']}")
    return LlmgwError(f"ComfyUI refuses the workflow: {'; '.join(causes) or answer['error']['message']}")
