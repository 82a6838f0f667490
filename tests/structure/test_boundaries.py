"""Rules about the source that no linter has."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

SOURCES = sorted((ROOT / "llmgw").rglob("*.py"))


def code_of(path):
    """Without comments and docstrings, which may name an engine to give a reason."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_no_code_outside_the_engines_names_one():
    outside = [path for path in SOURCES if ROOT / "llmgw/engines" not in path.parents]
    assert len(outside) > 200
    assert [str(path) for path in outside if re.search(r"vllm|llama\.?cpp|comfy", code_of(path), re.IGNORECASE)] == []


def test_the_transport_uses_no_private_part_of_another_package():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "llmgw/transport").glob("*.py")]
    attributes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    private = [ast.unparse(node) for node in attributes if re.match(r"_[a-z]", node.attr)]
    assert private and [name for name in private if not re.fullmatch(r"self\.\w+", name)] == []


def test_no_step_handler_makes_a_call_that_blocks():
    """A handler that waited for one node would hold up the controller's heartbeat to all the others."""
    handlers = [path for path in SOURCES if path.parent == ROOT / "llmgw/control/steps"]
    assert handlers and [path.name for path in handlers if re.search(r"\.(call|result|sleep)\(", code_of(path))] == []


MISTAKES = """
from llmgw.agent.folder import Folder
from llmgw.control.fleet.session import NodeSession
from llmgw.protocol.agent import Agent

def mistakes(session: NodeSession, folder: Folder) -> None:
    link = session.require_link()
    session.report["replicas"][0]["stat"]
    session.report["lease"]["epoch"] + "1"
    link.call(Agent.stop, id="m", grace=1)
    link.call(Agent.drain, on="yes")
    link.call(Agent.restart)
    link.call(Agent.launch, id="m")["replica"]["modle"]
    next(link.submit(Agent.logs, id="m", lines=1, follow=False).chunks()) + 1
    folder.require()["gpus"]
    folder.status()["sate"]
"""


@pytest.mark.slow
def test_mypy_finds_mistakes_in_the_use_of_the_protocol(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", tmp_path / "mistakes.py"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert set(map(int, re.findall(r"mistakes\.py:(\d+): error", found))) == set(range(8, 17)), found
