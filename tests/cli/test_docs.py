"""The manual agrees with the product, and uses the field's words. tests/guides runs the commands in the guides."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from llmgw.cli.main import COMMANDS, parser_for
from llmgw.config.load import load
from llmgw.config.schema import schema
from llmgw.engines import ENGINES
from llmgw.model.plan import Why
from tests.support.tools import ROOT, write_tree

DOCS = ROOT / "docs"
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
REFERENCE = "".join(text for page, text in PAGES.items() if page.parent.name == "reference")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXAMPLES = [code for text in PAGES.values() for language, code in BLOCK.findall(text) if language == "yaml"]
# What not to write, and what to write instead. Code spans are exempt, since released names keep their spelling.
DIALECT = {
    r"cards?": "GPU",
    r"the (idle )?loop('s)?": "the controller",
    r"fleet record|keepers?": "the cluster state, or the nodes that store it",
    r"(its|a|their) shares?": "VRAM limit",
    r"foreign (memory|process\w*)": "used by other processes",
    r"(go|goes|went) by|keeps? up the": "target revision, reconciles",
    r"(is|a|the) held(?!-out| to)": "awaiting approval",
    r"models? on demand": "autoscaling",
    r"mends?": "fix",
    r"(the|of) pairs": "training examples",
    r"(the|controller's) store": "state directory",
    r"standstill": "blocked",
    r"displac\w+": "preempt",
    r"silent|sightings?": "unreachable, last seen",
    r"census|herds?|humility|errands?|scouts?|oracle|lookout|shelf|doomed": "the name that the code has now",
}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", PAGES[page])


def links(page):
    """Each as the file that it leads to, and its anchor."""
    found = re.findall(r"\]\(([^)#]*)(?:#([^)]+))?\)", prose(page))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        parser_for(command).parse_args([command, "--help"])
    return set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) - {"--help"}


def settings(rule):
    for name, child in rule.get("items", rule).get("properties", {}).items():
        yield from (name, *settings(child))


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_yaml_example_is_valid(tmp_path, example):
    shutil.copytree(ROOT / "catalog.example/workflows", tmp_path / "catalog/workflows")
    files = {"cluster.yaml": "{version: 1, name: docs, nodes: [{name: a}]}"}
    example = example.replace("gpu_memory_mib: auto", "gpu_memory_mib: 1000")  # there is no lock file here
    named = [part.split("\n", 1) for part in re.split(r"(?m)^# (?=\S+\.yaml$)", example)[1:]]
    if named:  # it names its files, and may lean on the example of training
        shutil.copytree(ROOT / "examples/facts", tmp_path, dirs_exist_ok=True)
        files = {"scripts/tune.py": ""}
    if example.startswith("# added to cluster.yaml"):
        named = [("cluster.yaml", "version: 1\nname: t\nnodes: [{name: head}, {name: gpu1}, {name: gpu2}]\n" + example)]
    if example.startswith("# added to catalog/"):
        named = [("catalog/m.yaml", "name: m\nsource: /m\nprofiles: [{name: p, engine: vllm}]\n" + example)]
    files |= dict(named or [("cluster.yaml" if "nodes:\n" in example else "catalog/m.yaml", example)])
    desired = load(write_tree(tmp_path, files))
    assert desired.models or desired.name != "docs"


def test_every_setting_and_default_version_is_in_the_reference():
    words = {word for code in re.findall(r"`([^`\n]+)`", REFERENCE) for word in re.findall(r"\w+", code)}
    assert {name for kind in ("cluster", "model", "job", "runtime") for name in settings(schema(kind))} - words == set()
    assert all(f"| `{name}` | {engine.default_version} |" in REFERENCE for name, engine in ENGINES.items())


def test_every_reason_to_wait_is_in_the_reference():
    assert [code for code in Why if f"`{code}`" not in PAGES[DOCS / "reference/plans.md"]] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_in_the_reference(command, capsys):
    text = PAGES[DOCS / "reference/commands.md"]
    assert f"`llmgw {command}" in text
    assert {flag for flag in flags_of(command, capsys) if f"`{flag}" not in text} == set()


@each(PAGES)
def test_every_command_that_a_page_shows_exists_with_its_flags(page, capsys):
    scripts = [code for language, code in BLOCK.findall(PAGES[page]) if language in ("sh", "console")]
    shown = re.findall(r"`llmgw ([a-z]+)([^`]*)`", prose(page))
    shown += re.findall(r"(?:^ *|\$ |&& |until )llmgw ([a-z]+)([^\n&|;#]*)", "".join(scripts), re.MULTILINE)
    for command, arguments in shown:
        assert command in COMMANDS
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags_of(command, capsys), f"llmgw {command}{arguments}"


def test_the_plan_in_the_readme_is_what_llmgw_prints():
    [shown] = [code for language, code in BLOCK.findall(PAGES[ROOT / "README.md"]) if language == "console"]
    command, *lines = shown.splitlines()
    printed = subprocess.check_output([sys.executable, "-m", *shlex.split(command)[1:]], cwd=ROOT, text=True)
    real = [line.split() for line in printed.splitlines()]
    assert [line for line in lines if line.split() not in [*real, ["..."]]] == []


@each(PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(PAGES) - {path for path, _ in links(index)} == {index, ROOT / "README.md"}


@each(PAGES)
def test_no_page_uses_a_private_word_for_what_the_field_has_a_name_for(page):
    text = " ".join(re.sub(r"`[^`]*`|\]\([^)]*\)", "_", prose(page)).split())
    found = {instead: re.search(rf"\b({word})\b", text, re.IGNORECASE) for word, instead in DIALECT.items()}
    assert {match[0]: f"write: {instead}" for instead, match in found.items() if match} == {}
