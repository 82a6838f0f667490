import json

import pytest

from llmgw.config.files import decoded
from llmgw.config.problems import ConfigError
from llmgw.config.training_data import read_examples

CLEAN = [("Wo ist Köln?", 'Am Rhein, "links".'), ("2+2?", "4")]
CSV = 'q,a\nWo ist Köln?,"Am Rhein, ""links""."\n2+2?,4\n'


def lines(question, answer):
    return "".join(json.dumps({question: q, answer: a}) + "\n" for q, a in CLEAN)


def parsed(data, name="pairs.csv"):
    file = decoded(name, data if isinstance(data, bytes) else data.encode())
    return [tuple(message["content"] for message in messages) for _, messages in read_examples(file)]


@pytest.mark.parametrize(
    "data",
    [
        lines("q", "a"),
        lines("Question", "Answer").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines("prompt", "completion").replace('"4"', "4").encode("utf-16"),
        "".join(
            json.dumps({"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}) + "\n"
            for q, a in CLEAN
        ),
        CSV,
        CSV.replace("\n", "\r").replace("ö", "o\N{COMBINING DIAERESIS}"),
        'sep=;\r\n"Question";"Answer";Note;\r\nWo ist Köln?;"Am Rhein, ""links"".";;\r\n;;;\r\n2+2?;4;easy;\r\n'.encode(
            "utf-8-sig"
        ),
        'Our pairs\t\n\t\nq\ta\nWo ist Köln?\t"Am Rhein, ""links""."\n2+2?\t4'.encode("utf-16"),
    ],
    ids=range(8),
)
def test_training_examples_read_alike_however_they_were_saved(data):
    assert parsed(data) == CLEAN


@pytest.mark.parametrize(
    "data, message",
    [
        (lines("q", "a") + '{"q": "x"}', ':3: it has "q", which is no known form'),
        (lines("q", "a") + '{"q": "x", "a": " "}', ':3: "a" is empty'),
        ('{"q": "x", "a": "y", "A": "z"}', ":1: a field is there twice"),
        ('{"q": "x", "a": "y"', ":1: this is not JSON"),
        ('[\n{"q": "x", "a": "y"}]', ":1: this begins one JSON document"),
        ('{"messages": [{"role": "user", "content": "x"}]}', "end with the assistant's answer"),
        ('{"q": "\\ud83d", "a": "y"}', "half of a character"),
        ('{"q":' * 100_000, "nested too deeply"),
        ('q,a\n"two\nlines",y\nWell, why?,z\n', ":4: the row has 3 cells"),
        ('q,a\nx,"open\ny,z\n', ":2: a quote is not closed"),
        ("x,y\n1,2\n", "no line near the top names the columns"),
        (CSV.encode("cp1252"), ":2: the file is not UTF-8"),
        ("q,a\n", "it has no training examples"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named(data, message):
    with pytest.raises(ConfigError, match=message):
        parsed(data)


def run_of(site, **settings):
    return site.job(**settings).desired().jobs[0].run


def test_a_run_is_known_by_what_decides_its_result(site):
    site.node("a").model("m").files |= {"pairs.jsonl": lines("q", "a"), "same.csv": CSV, "other.csv": CSV + "x,y\n"}
    first = run_of(site)
    assert first == "j-61f0dec8249a"  # the cluster state has these, so a change would train every job again
    alike = [{"data": "same.csv"}, {"node": "a", "gpu_memory_mib": 9}, {"serve": True, "suspend": True}]
    assert {run_of(site, **settings) for settings in [*alike, {"labels": {"a": "b"}, "lora": {"rank": 8}}]} == {first}
    others = [
        {"data": "other.csv"},
        {"lora": {"seed": 1}},
        {"base": "/other"},
        {"num_nodes": 2},
        {"packages": ["a==1"]},
    ]
    assert len({first, *(run_of(site, **settings) for settings in others)}) == 6
    site.runtime(command=["x"], files=["other.csv"])
    before = run_of(site, runtime="r")
    site.files["other.csv"] += " "
    assert run_of(site, runtime="r") != before


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"model": "n"}, 'no model named "n"'),
        ({"data": "../outside.csv"}, "it leads outside the repo"),
        ({"base": "hf://org/smol-GGUF"}, "is GGUF, which cannot be trained on"),
        ({"env": {"PET_NNODES": "3"}}, "PET_NNODES cannot be set"),
        ({"command": ["x"]}, 'the built-in runtime takes no "command"'),
        ({"runtime": "r", "packages": ["--index-url=x"]}, "a package is pinned"),
        ({"runtime": "r", "initializers": {"dataset": {"storage_uri": "s3://x"}}}, 'needs a "command"'),
        ({"runtime": "r", "serve": True}, '"serve" needs the "model"'),
    ],
)
def test_a_mistake_in_a_job_is_named(site, settings, message):
    with pytest.raises(ConfigError, match=message):
        site.node("a").model("m").runtime(command=["x"]).job(**settings).desired()
