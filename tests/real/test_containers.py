"""The real llama.cpp in real Podman and Apptainer, from an image that is laid out like its official one."""

import json
from pathlib import Path

import pytest

from llmgw.engines import ENGINES
from tests.real.test_main_job import QUESTION, SMOL
from tests.support.client import post, talk
from tests.support.containers import IMAGE
from tests.support.images import layer, with_libraries

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.long]


def test_llama_cpp_serves_is_rolled_and_is_cleaned_up_in_podman_and_apptainer(real, workdir, containers):
    real.node(workdir=workdir).model("smol", source=SMOL, context_length=256).apply()  # installs it, and converts
    arguments = Path(f"/proc/{real.ready()['pid']}/cmdline").read_text().split("\0")
    mapped = {line.split()[-1] for line in Path(f"/proc/{real.ready()['pid']}/maps").read_text().splitlines()}
    real.run("destroy", "--auto-approve")
    program, weights = arguments[0], arguments[arguments.index("--model") + 1]
    assert ENGINES["llamacpp"].default_version in program
    files = with_libraries(program, "/bin/sh", *(path for path in mapped if ".so" in path))

    lab = containers
    prefix = str(Path(program).parents[1])
    files = {name.replace(prefix, "/app"): source for name, source in files.items()}
    lab.registry.push("site/engine:1", layer(files), Entrypoint=["/app/bin/llama-server"], WorkingDir="/app")
    lab.cluster["engines"] = {"llamacpp": {"image": IMAGE}}
    lab.cluster["gateway"]["affinity"] = False
    lab.machine("a", "podman").machine("b", "apptainer")
    lab.model(replicas=2, source=weights, context_length=256, args=["--threads", "1"]).models["m"]["spread"] = "node"
    lab.run("lock"), lab.apply()
    first = {replica["id"] for replica in lab.replicas("ready")}
    lab.profile("m")["context_length"] = 512
    lab.apply()
    assert lab.engines() == {"a": 1, "b": 1} and first.isdisjoint(replica["id"] for replica in lab.replicas())
    assert len(lab.containers("a")) == 1

    lab.inside = lab.hosts["desk"][0].enter
    gateway = lab.gateway()
    for _ in lab.cluster["nodes"]:
        status, answer = lab.desk.submit(post, gateway, talk(QUESTION, temperature=0, max_tokens=10)).result()
        assert status == 200 and "Paris" in json.dumps(answer)
    lab.run("destroy", "--auto-approve")
    assert lab.engines() == {"a": 0, "b": 0} and not lab.containers("a")
