"""Compares a workflow with what ComfyUI's /object_info lists: the node classes, and the choices for their inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# A node may accept a value that its choices lack, so only what looks like a file's name is held to them.
_FILE_NAME = re.compile(r"[^:]+\.[A-Za-z][A-Za-z0-9]{1,11}")


def first_missing(graph: Mapping[str, Any], classes: Any) -> tuple[str, str] | None:
    """What the workflow needs, and what ComfyUI has instead."""
    if not isinstance(classes, dict):
        return "a list of node classes", "something else"
    for id, node in graph.items():
        if not isinstance(node["class_type"], str) or node["class_type"] not in classes:
            return f'the class "{node["class_type"]}" of node {id}', "no such class"
    for id in _nodes_that_run(graph, classes):
        name = graph[id]["class_type"]
        for input, value in graph[id]["inputs"].items():
            choices = _choices(classes[name], input) if isinstance(value, str) and _FILE_NAME.fullmatch(value) else None
            if choices is not None and value not in choices:
                has = f"only {', '.join(map(str, choices))}" if choices else "no file of that sort"
                return f'the file "{value}" for {input} of node {id} ({name})', has
    return None


def _nodes_that_run(graph: Mapping[str, Any], classes: Mapping[str, Any]) -> list[str]:
    """ComfyUI runs the output nodes and what they depend on. A link is the id of a node, and one of its outputs."""
    found = [id for id, node in graph.items() if classes[node["class_type"]].get("output_node")]
    for id in found:  # the list grows
        for value in graph[id]["inputs"].values():
            source = str(value[0]) if isinstance(value, list) and len(value) == 2 else None
            if source and source in graph and source not in found:
                found.append(source)
    return found


def _choices(node_class: Mapping[str, Any], input: str) -> list[Any] | None:
    groups = node_class.get("input", {})
    declared = (groups.get("required") or {}).get(input) or (groups.get("optional") or {}).get(input)
    if not isinstance(declared, list):
        return None
    choices = declared[1].get("options") if declared[0] == "COMBO" and len(declared) > 1 else declared[0]
    return choices if isinstance(choices, list) else None
