"""The docs say what the product is."""

import re
import shutil

import pytest

from llmgw.cli.main import COMMANDS, parser_for
from llmgw.config.load import load
from llmgw.config.schema import schema
from llmgw.engines import ENGINES
from tests.support.tools import ROOT, write_tree

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
EXAMPLES = [block for text in PAGES.values() for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_yaml_example_is_valid(tmp_path, example):
    shutil.copytree(ROOT / "catalog.example/workflows", tmp_path / "catalog/workflows")
    files = {"cluster.yaml": "{version: 1, name: docs, nodes: [{name: a}]}"}
    named = [part.split("\n", 1) for part in re.split(r"(?m)^# (?=\S+\.yaml$)", example)[1:]]
    if named:  # it has several files, and may lean on the example of training
        shutil.copytree(ROOT / "examples/facts", tmp_path, dirs_exist_ok=True)
        files = {"scripts/tune.py": ""}
    if example.startswith("slurm:"):  # it is added to the tutorial's cluster.yaml
        named = [("cluster.yaml", "version: 1\nname: t\nnodes: [{name: head}, {name: gpu1}, {name: gpu2}]\n" + example)]
    desired = load(
        write_tree(
            tmp_path, files | dict(named or [("cluster.yaml" if "nodes:\n" in example else "catalog/m.yaml", example)])
        )
    )
    assert desired.models or desired.name != "docs"


def settings(rule):
    for name, child in rule.get("items", rule).get("properties", {}).items():
        yield from (name, *settings(child))


def test_every_setting_and_default_version_is_documented():
    text = "".join(text for page, text in PAGES.items() if page.parent.name == "reference")
    words = {word for code in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"\w+", code)}
    assert {name for kind in ("cluster", "model", "job", "runtime") for name in settings(schema(kind))} - words == set()
    assert all(f"| `{name}` | {engine.default_version} |" in text for name, engine in ENGINES.items())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_documented(command, capsys):
    with pytest.raises(SystemExit):
        parser_for(command).parse_args([command, "--help"])
    flags = set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) - {"--help"}
    text = PAGES[ROOT / "docs/reference/commands.md"]
    assert f"`llmgw {command}" in text and {flag for flag in flags if f"`{flag}" not in text} == set()


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", text):
            path = (page.parent / target).resolve()
            assert path.exists(), f"{page.name}: {target}"
            headings = PAGES.get(path, "").lower().replace(".", "")
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in headings, f"{page.name}: {anchor}"
