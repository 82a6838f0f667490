"""The workflow of a profile whose engine runs one."""

from typing import Any

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.jsonfile import parse_json
from llmgw.config.problems import ConfigError, Problem
from llmgw.engines.workflows import WorkflowEngine
from llmgw.model.desired import CustomNode, Workflow
from llmgw.model.source import hub_source
from llmgw.model.text import did_you_mean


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
    if not checkpoint:
        profile.refuse("engine", "the source names no file, so the checkpoint is unknown", f"set {key}.checkpoint")
    nodes = tuple(CustomNode(**node) for node in (own if "nodes" in own else shared).get("nodes", ()))
    if len({node.folder for node in nodes}) < len(nodes):
        (own if "nodes" in own else shared).refuse("nodes", "two custom nodes have repositories of the same name")
    inputs = _inputs(engine, graph, owner["workflow"], shared.child("inputs"), own.child("inputs"))
    return Workflow(owner["workflow"], graph, checkpoint, shared.get("output", "images"), inputs, nodes)


def _inputs(engine: WorkflowEngine, graph: dict[str, Any], path: str, shared: Entry, own: Entry) -> dict[str, str]:
    present, inputs = engine.input_names(graph), engine.default_inputs(graph)
    for field, entry in {**dict.fromkeys(shared.data, shared), **dict.fromkeys(own.data, own)}.items():
        inputs[field] = entry[field]
        if entry[field] not in present:
            entry.refuse(field, f'{path} has no input "{entry[field]}"', did_you_mean(entry[field], present))
    return inputs


def _graph(engine: WorkflowEngine, name: str, files: Files) -> dict[str, Any]:
    graph: dict[str, Any] = parse_json(files.read(name))
    if problem := engine.graph_problem(graph):
        raise ConfigError([Problem(name, 0, *problem)])
    return graph
