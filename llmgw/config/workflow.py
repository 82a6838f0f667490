"""The workflow of a profile whose engine runs one."""

import base64
import hashlib
from typing import Any

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.jsonfile import parse_json
from llmgw.config.problems import ConfigError, Problem
from llmgw.config.sources import check_source
from llmgw.engines.workflows import OWN_FIELDS, WorkflowEngine
from llmgw.model.desired import CustomNode, Workflow
from llmgw.model.source import hub_source
from llmgw.model.text import did_you_mean

MAX_REPO_FILES_BYTES = 8 * 2**20  # they travel in the launch


def read_workflow(engine: WorkflowEngine, profile: Entry, model: Entry, source: str, files: Files) -> Workflow | None:
    key = engine.name
    own, shared = profile.child(key), model.child(key)
    owner = own if "workflow" in own else shared
    if "workflow" not in owner:
        profile.refuse("engine", f"a {key} profile needs a workflow", f"set {key}.workflow on it or on the model")
        return None
    try:
        graph = _graph(engine, owner["workflow"], files)
    except ConfigError as error:
        owner.refuse_file("workflow", error)
        return None
    hub = hub_source(source)
    file_name = ((hub.file or "") if hub else source).rpartition("/")[2]
    checkpoint = own.get("checkpoint") or shared.get("checkpoint") or file_name
    if not source and (checkpoint or "checkpoint" in own.child("inputs") or "checkpoint" in shared.child("inputs")):
        profile.refuse("engine", '"checkpoint" is about the "source", and there is none')
    elif source and not checkpoint:
        profile.refuse("engine", "the source names no file, so the checkpoint is unknown", f"set {key}.checkpoint")
    nodes = tuple(CustomNode(**node) for node in (own if "nodes" in own else shared).get("nodes", ()))
    if len({node.folder for node in nodes}) < len(nodes):
        (own if "nodes" in own else shared).refuse("nodes", "two custom nodes have repositories of the same name")
    inputs: dict[str, str | list[str]] = {**engine.default_inputs(graph)} if source else {}
    inputs |= _inputs(engine.input_names(graph), owner["workflow"], _merged("inputs", shared, own))
    sources, contents = _files(_merged("files", shared, own), files)
    return Workflow(
        owner["workflow"],
        graph,
        checkpoint,
        shared.get("output", "images"),
        inputs,
        nodes,
        output_key=own.get("output_key") or shared.get("output_key"),
        files=sources,
        repo_files={name: hashlib.sha256(data).hexdigest() for name, data in contents.items()},
        contents={name: base64.b64encode(data).decode() for name, data in contents.items()},
    )


def _merged(key: str, *layers: Entry) -> dict[str, Entry]:
    """For each name in this setting, the last layer's that has it."""
    return {name: layer.child(key) for layer in layers for name in layer.get(key, ())}


def _inputs(present: list[str], path: str, owners: dict[str, Entry]) -> dict[str, str | list[str]]:
    inputs: dict[str, str | list[str]] = {}
    for field, entry in owners.items():
        targets = [entry[field]] if isinstance(entry[field], str) else list(entry[field])
        inputs[field] = targets if len(targets) > 1 else targets[0]
        if field in OWN_FIELDS:
            entry.refuse(field, f'"{field}" has a meaning of its own in a request', "choose another name")
        elif field == "images" and "image" in owners:
            entry.refuse(field, 'give "image" or "images", not both')
        for target in (target for target in targets if target not in present):
            entry.refuse(field, f'{path} has no input "{target}"', did_you_mean(target, present))
    return inputs


def _files(owners: dict[str, Entry], files: Files) -> tuple[dict[str, str], dict[str, bytes]]:
    """The sources of those that a node fetches or has, and the contents of those from the repo."""
    sources: dict[str, str] = {}
    contents: dict[str, bytes] = {}
    for name, entry in sorted(owners.items()):
        if outer := next((other for other in owners if name.startswith(f"{other}/")), None):
            entry.refuse(name, f"{name} would be inside {outer}")
        elif entry[name].startswith(("hf://", "/", "~/")):
            check_source(entry, name)
            sources[name] = entry[name]
        else:
            try:
                contents[name] = files.read_bytes(entry[name], MAX_REPO_FILES_BYTES)
            except ConfigError as error:
                entry.refuse_file(name, error)
            if sum(map(len, contents.values())) > MAX_REPO_FILES_BYTES:
                message = f"a workflow's files from the repo may have {MAX_REPO_FILES_BYTES // 2**20} MiB in all"
                entry.refuse(name, message, "keep larger ones on the hub, or on the nodes")
                break
    return sources, contents


def _graph(engine: WorkflowEngine, name: str, files: Files) -> dict[str, Any]:
    graph: dict[str, Any] = parse_json(files.read(name))
    if problem := engine.graph_problem(graph):
        raise ConfigError([Problem(name, 0, *problem)])
    return graph
