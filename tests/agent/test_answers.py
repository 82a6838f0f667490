"""What counts as the expected answer."""

import json

import pytest

from llmgw.agent.checks.answers import mismatch

CALL = {"function": {"name": "weather", "arguments": '{"city": "Paris", "days": 2}'}}
ANSWER = json.dumps({"choices": [{"message": {"content": "Héllo", "tool_calls": [CALL]}}], "data": [[0.5, 1.0]]})
FUNCTION = "choices.0.message.tool_calls.0.function"


def check(**expected):
    return mismatch({"name": "", "path": "/", "body": None, **expected}, ANSWER)


@pytest.mark.parametrize(
    "name, value",
    [
        (f"{FUNCTION}.name", "weather"),
        (f"{FUNCTION}.arguments.city", "Paris"),
        ("data.0.length", 2),
        ("data.0.1", 1),
        ("data", [[0.5, 1]]),
        ("choices.0.message.content.length", 5),
    ],
)
def test_a_field_is_found_by_its_dotted_name(name, value):
    assert not check(json={name: value})


@pytest.mark.parametrize(
    "name, value, got",
    [
        ("data.0.length", 576, "2"),
        ("data.0.1", True, "1.0"),
        (f"{FUNCTION}.arguments.days", "2", "2"),
        ("data.1", None, "an answer without that field"),
        ("data.0.0.deeper", 1, "an answer without that field"),
    ],
)
def test_a_wrong_or_missing_field_is_named_with_what_it_was(name, value, got):
    wrong = check(json={name: value})
    assert wrong.expected == f"{name} to be {json.dumps(value)}" and wrong.got.partition(":")[0] == got


def test_a_prompts_answer_is_only_its_text():
    text = {"text": "choices.0.message.content"}
    assert not check(contains=["éll", "o"], **text) and not check(contains=["Paris"])
    assert check(contains=["éll", "Paris"], **text) == ('an answer that contains "Paris"', '"Héllo"')


def test_any_text_is_found_in_a_whole_answer_however_the_engine_escapes_it():
    assert not check(contains=["Héllo"])


def test_an_answer_with_no_text_contains_nothing():
    expected = {"name": "", "path": "/", "body": None, "text": "content", "contains": ["null"]}
    assert mismatch(expected, '{"content": null}') and mismatch(expected, "[" * 100_000)


CLASSES = {
    "Loader": {"input": {"required": {"file": [["a.safetensors"]], "mode": [["fast"]]}}},
    "Newer": {"input": {"optional": {"file": ["COMBO", {"options": []}]}}},
    "Save": {"input": {"required": {"prefix": ["STRING", {}]}}, "output_node": True},
}


def missing(node_class, linked=True, **inputs):
    save = {"class_type": "Save", "inputs": {"prefix": "out.png", "from": ["1", 0] if linked else None}}
    graph = {"1": {"class_type": node_class, "inputs": inputs}, "2": save}
    return mismatch({"name": "", "path": "/", "body": None, "graph": graph}, json.dumps(CLASSES))


def test_a_workflow_needs_every_class_and_the_files_of_the_nodes_that_run():
    assert missing("Unknown", linked=False) == ('the class "Unknown" of node 1', "no such class")
    assert missing("Loader", file="b.ckpt") == ('the file "b.ckpt" for file of node 1 (Loader)', "only a.safetensors")
    assert missing("Newer", file="sub/b.pt").got == "no file of that sort"
    assert not missing("Loader", file="a.safetensors", mode="unlisted 1.5")
    assert not missing("Loader", linked=False, file="b.ckpt") and not missing("Loader", file=None)
