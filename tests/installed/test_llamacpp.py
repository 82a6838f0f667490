"""llama.cpp's builds from conda-forge. What they serve is tested in everyday CI, under tests/real."""

import json
import os
import subprocess

import pytest

from llmgw.engines import ENGINES
from tests.installed.recipes import arguments, every_recipe
from tests.support.offline import H100, V100

VERSION = ENGINES["llamacpp"].default_version
CUDA_VERSION = os.environ.get("LLMGW_TEST_LLAMACPP_CUDA", VERSION)  # for a mirror that lacks the default's CUDA builds


def test_it_installs_and_answers_and_its_parser_takes_every_recipe(bare, tmp_path):
    live = bare().model()
    assert [message for level, message, _ in live.findings("llamacpp") if level == "ok"] == [
        "it is installed, and loads",
        "it starts and answers",
    ]

    def refusal(given):
        """llama-server acts on `--version` only after it has parsed all earlier arguments."""
        command = [live.installed(f"llama.cpp-{VERSION}-cpu") / "bin/llama-server", *given, "--version"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode and done.stderr

    cases = [arguments(preview) for preview in every_recipe(tmp_path / "site", "llamacpp")]
    on_the_cpu = [["none" if argument.startswith("CUDA0") else argument for argument in case] for case in cases]
    assert len(cases) > 10 and not [*filter(None, map(refusal, on_the_cpu))]
    assert "invalid argument" in refusal(["--pooling=mean"])


@pytest.mark.parametrize("gpu, title, build", [(V100, "cuda12", "cuda12"), (H100, "cuda", "cuda13")])
def test_with_a_cuda_13_driver_each_gpu_gets_a_build_of_a_cuda_that_has_it(bare, gpu, title, build):
    live = bare(gpu).model(gpu={}, version=CUDA_VERSION)
    imports, sees = live.findings("llamacpp")
    assert imports[0] == "ok" and sees[0] == "problem" and "libcuda.so.1" in sees[2]
    manifest = json.loads((live.installed(f"llama.cpp-{CUDA_VERSION}-{title}") / ".llmgw.json").read_text())
    assert any(name.startswith(f"llama.cpp-{CUDA_VERSION}-{build}") for name in manifest["packages"])
