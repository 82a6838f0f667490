"""A ComfyUI profile's workflow."""

import json
from typing import Any

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.jsonfile import parse_json
from llmgw.config.problems import ConfigError, Problem
from llmgw.model.desired import CustomNode, Workflow
from llmgw.model.source import hub_source
from llmgw.model.text import did_you_mean


def read_workflow(profile: Entry, model: Entry, source: str, files: Files) -> Workflow | None:
    own, shared = profile.child("comfyui"), model.child("comfyui")
    owner = own if "workflow" in own else shared
    if "workflow" not in owner:
        profile.refuse("engine", "a comfyui profile needs a workflow", "set comfyui.workflow on it or on the model")
        return None
    try:
        graph = _graph(owner["workflow"], files)
    except ConfigError as error:
        owner.refuse_file("workflow", error)
        return None
    hub = hub_source(source)
    file_name = ((hub.file or "") if hub else source).rpartition("/")[2]
    checkpoint = own.get("checkpoint") or shared.get("checkpoint") or file_name
    if not checkpoint:
        profile.refuse("engine", "the source names no file, so the checkpoint is unknown", "set comfyui.checkpoint")
    nodes = tuple(CustomNode(**node) for node in (own if "nodes" in own else shared).get("nodes", ()))
    if len({node.folder for node in nodes}) < len(nodes):
        (own if "nodes" in own else shared).refuse("nodes", "two custom nodes have repositories of the same name")
    inputs = _inputs(graph, owner["workflow"], shared.child("inputs"), own.child("inputs"))
    return Workflow(owner["workflow"], graph, checkpoint, shared.get("output", "images"), inputs, nodes)


def _inputs(graph: dict[str, Any], path: str, shared: Entry, own: Entry) -> dict[str, str]:
    """Where nothing is said, the checkpoint goes to the workflow's loader if it has only one."""
    present = [f"{id}.{name}" for id, node in graph.items() for name in node["inputs"]]
    inputs: dict[str, str] = {}
    for name in "unet_name", "ckpt_name":
        loaders = [place for place in present if place.endswith(f".{name}")]
        inputs |= {"checkpoint": loaders[0]} if len(loaders) == 1 else {}
    for field, entry in {**dict.fromkeys(shared.data, shared), **dict.fromkeys(own.data, own)}.items():
        inputs[field] = entry[field]
        if entry[field] not in present:
            entry.refuse(field, f'{path} has no input "{entry[field]}"', did_you_mean(entry[field], present))
    return inputs


def _graph(name: str, files: Files) -> dict[str, Any]:
    graph = parse_json(files.read(name))
    if isinstance(graph, dict) and isinstance(graph.get("nodes"), list):
        hint = 'in ComfyUI choose Workflow > "Export (API)", and commit that file'
        raise ConfigError([Problem(name, 0, "it is in the editor's format, which the server cannot run", hint)])
    if not isinstance(graph, dict) or not graph:
        raise ConfigError([Problem(name, 0, "it is not a workflow in API format: an object with a key per node")])
    for key, node in graph.items():
        if not (isinstance(node, dict) and "class_type" in node and isinstance(node.get("inputs"), dict)):
            raise ConfigError([Problem(name, 0, f'its node {json.dumps(key[:60])} lacks "class_type" or "inputs"')])
    return graph
