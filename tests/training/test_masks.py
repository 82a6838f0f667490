"""The text that the model sees of an example, with what it is trained on in brackets."""

import json

import pytest

from llmgw.cli.example import compiled
from llmgw.trainer import data, masks
from llmgw.trainer.rows import Bad
from tests.training.test_data import read

PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}" + PROMPT
FULL = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }}|{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "|{% endfor %}" + PROMPT
)
LAST_THINKS = PLAIN.replace(":{{", ":{{ '()' if loop.last and m.role == 'assistant' }}{{")
OPENS_THOUGHTS = PLAIN.replace("assistant:", "assistant:(")
MOVES_THE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content ~ ' ' if loop.last }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}|{% endif %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def talk(*messages, **more):
    return {"messages": list(messages), **more}


Q, A = said("user", "Q"), said("assistant", "A")
TWO = talk(Q, A, said("user", "R"), said("assistant", "B"))
CALLS = talk(Q, said("assistant", "Wait.", tool_calls=[CALL]), tools=TOOLS)
THINKS = talk(Q, said("assistant", "A", reasoning_content="hm"))


def sequences(rows, template):
    return [parts for _, example in read(rows).found for parts in masks.sequences(example, compiled(template, {}))]


def seen(rows, template=FULL):
    return masks.marked(sequences(rows, template)).translate(str.maketrans("".join(masks.MARKS), "<>")).split("\n\n")


@pytest.mark.parametrize(
    "rows, expected",
    [
        (json.dumps([{"instruction": "Q", "input": "", "output": "A"}], indent=1), "user:Q|assistant:<A|>"),
        ("prompt,response\nQ,A", "user:Q|assistant:<A|>"),
        (
            [{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}],
            "user:Q|assistant:<A|>",
        ),
        ([talk(said("user", [{"type": "text", "text": "Q"}]), A)], "user:Q|assistant:<A|>"),
        ([talk(said("developer", "S"), Q, A)], "system:S|user:Q|assistant:<A|>"),
        ([talk(Q, A, system="S")], "system:S|user:Q|assistant:<A|>"),
        ([{"q": "Q", "a": "    A\n  B\n"}], "user:Q|assistant:<    A\n  B|>"),
        ([{"q": "Q", "a": "B", "label": False}, {"q": "Q", "a": "A", "label": True}], "user:Q|assistant:<A|>"),
        ([talk(Q, A | {"weight": 0}, Q, A | {"weight": 1})], "user:Q|assistant:A|user:Q|assistant:<A|>"),
        ([{"prompt": [Q, A, Q], "completion": [A]}], "user:Q|assistant:A|user:Q|assistant:<A|>"),
        ([TWO], "user:Q|assistant:<A|>user:R|assistant:<B|>"),
        ([THINKS], "user:Q|assistant:<(hm)A|>"),
        ([CALLS], 'tool f|user:Q|assistant:<Wait.f{"x": 1}|>'),
        (
            [talk(Q, said("assistant", None, tool_calls=[CALL]), said("tool", "3", tool_call_id="1"), A, tools=TOOLS)],
            'tool f|user:Q|assistant:<f{"x": 1}|>tool:3|assistant:<A|>',
        ),
        ([{"text": "Once"}], "<Once>"),
    ],
    ids=range(15),
)
def test_an_example_trains_as_it_means(rows, expected):
    assert seen(rows) == [expected]


def test_a_context_comes_before_the_question_and_an_input_after_it():
    assert sequences("context,question,answer\nC,Q,A", PLAIN) == [["user:C\n\nQ|assistant:", "A|"]]
    assert sequences([{"instruction": "Q", "input": "I", "output": "A"}], PLAIN) == [["user:Q\n\nI|assistant:", "A|"]]


def test_every_answer_is_trained_on_after_the_prompt_that_it_would_get():
    assert seen([TWO], LAST_THINKS) == ["user:Q|assistant:<()A|>", "user:Q|assistant:A|user:R|assistant:<()B|>"]
    assert seen([TWO], OPENS_THOUGHTS) == ["user:Q|assistant:<A|>user:R|assistant:<B|>"]
    no_end = "{% for m in messages %}<{{ m.role }}>{{ '</t>' * (m.role != 'user') }}{{ m.content }}{% endfor %}"
    no_end += "{{ '<assistant><t>' if add_generation_prompt }}"
    assert sequences([TWO], no_end) == [["<user>Q<assistant>", "</t>A<user>", "R<assistant>", "</t>B<user>"]]
    assert seen([CALLS], FULL.replace("arguments | tojson", "arguments + ''")) == seen([CALLS])
    with_system = TWO | {"system": "S"}
    assert seen([with_system], MOVES_THE_SYSTEM) == ["[INST]S Q[/INST]<A|>", "[INST]Q[/INST]A|[INST]S R[/INST]<B|>"]


@pytest.mark.parametrize(
    "row, template, cause",
    [
        (CALLS, PLAIN, "leaves out tool calls"),
        (talk(Q, A, tools=[{"name": "lookup"}]), PLAIN, "leaves out the tools"),
        (THINKS, PLAIN, "leaves out reasoning; .* list reasoning_content in the job's ignore_fields"),
        (TWO, "{{ raise_exception('roles must alternate') }}", "refuses it: roles must alternate"),
    ],
)
def test_what_the_template_cannot_show_is_refused(row, template, cause):
    with pytest.raises(Bad, match=cause):
        sequences([row], template)


def test_only_the_tokens_of_answers_get_loss():
    def by_letter(text, add_special_tokens):
        return {"input_ids": list(text.encode())}

    [parts] = sequences([TWO], PLAIN)
    found = data.tokenized(by_letter, parts)
    assert bytes(found.tokens) == b"user:Q|assistant:A|user:R|assistant:B|" and found.trained == 4
    assert (
        bytes(ord(".") if each == data.IGNORED else each for each in found.labels)
        == b"." * 17 + b"A|" + b"." * 17 + b"B|"
    )
