"""Command lines as `llmgw render` shows them, with values in place of what a node would fill in."""

import re
from dataclasses import replace

from llmgw.config.load import load
from llmgw.config.snapshot import read_snapshot
from llmgw.control.preview import previews
from tests.support.offline import H100, T4, Site
from tests.support.tools import ROOT

ADAPTERS = [{"name": "tuned", "source": "/adapters/tuned"}]
PROFILES = {
    "vllm": [
        {},
        {"gpu_memory_mib": 9000, "context_length": 4096, "max_concurrent": 8, "start_timeout": "1h"},
        {"gpus_per_node": 4, "tp": 2},
        {"gpus_per_node": 4, "dp": 4},
        {"gpus_per_node": 4, "nodes": 2},
        {"gpus_per_node": 4, "nodes": 2, "dp": 4},
        {"gpu_class": "t4-15g"},
    ],
    "llamacpp": [
        {},
        {"gpu": None},
        {"gpus_per_node": 2, "gpu_memory_mib": 9000, "max_concurrent": 8},
        {"context_length": 1024, "args": ["--embeddings", "--pooling=mean"]},
        {"context_length": 1024, "args": ["--reranking", "--parallel", "2"]},
    ],
}


def arguments(preview, weights="/weights"):
    """The arguments that follow the program."""
    values = {"port>": "18000", "address>": "127.0.0.1", "rank>": "16", "": weights}

    def value(placeholder):
        return next(value for end, value in values.items() if placeholder[0].endswith(end))

    return [re.sub(r"<[^<>]+>", value, argument) for argument in preview.command[1:]]


def of_site(site):
    desired = site.desired()
    return [preview for model in desired.models for preview in previews(desired, site.snapshot, model)]


def every_recipe(folder, engine):
    """Each of PROFILES with and without adapters, and each profile of catalog.example."""
    site = Site(folder).node("a", *[H100] * 4, T4).node("b", *[H100] * 4)
    for number, profile in enumerate(PROFILES.get(engine, ())):
        site.model(f"plain{number}", engine=engine, **profile).model(f"tuned{number}", engine=engine, **profile)
        site.models[f"tuned{number}"]["adapters"] = ADAPTERS
    example, snapshot = (
        load(ROOT / "examples/mixed-fleet", ROOT),
        read_snapshot(ROOT / "examples/mixed-fleet/snapshot.json"),
    )
    assert {model.name for model in example.models} == {path.stem for path in ROOT.glob("catalog.example/*.yaml")}
    direct = replace(example, nodes=tuple(replace(node, direct=True) for node in example.nodes))
    found = [
        preview for desired in (example, direct) for m in desired.models for preview in previews(desired, snapshot, m)
    ]
    return [preview for preview in [*of_site(site), *found] if preview.engine == engine]
