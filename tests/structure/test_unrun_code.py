"""Benchmarks and opt-in suites run seldom, so a rename can break them unseen."""

import ast
import pkgutil

import pytest

from tests.support.tools import ROOT

FOLDERS = "benchmarks", "tests/gpu", "tests/installed", "tests/releases", "tests/vm"


def imported_from_the_project(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("llmgw", "tests", "benchmarks"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_every_name_that_it_imports_from_the_project_exists(folder):
    names = {name for file in (ROOT / folder).rglob("*.py") for name in imported_from_the_project(file)}
    assert names
    for name in sorted(names):
        pkgutil.resolve_name(name)
