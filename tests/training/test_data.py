"""Files of training data, as people save and publish them."""

import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from llmgw.config.problems import ConfigError
from llmgw.config.training_data import read_examples
from llmgw.model.training import Reading

CLEAN = [("Wo ist Köln?", 'Am Rhein, "links".'), ("2+2?", "4")]
CSV = 'q,a\nWo ist Köln?,"Am Rhein, ""links""."\n2+2?,4\n'


def lines(question, answer):
    return "".join(json.dumps({question: q, answer: a}) + "\n" for q, a in CLEAN)


def read(data, name="pairs.csv", **reading):
    data = "\n".join(map(json.dumps, data)) if isinstance(data, list) else data
    return read_examples(name, data if isinstance(data, bytes) else data.encode(), Reading(**reading))


def parsed(data, **reading):
    return [tuple(each["content"] for each in example["messages"]) for _, example in read(data, **reading).found]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def turns(key, role, content, roles, wrap=str):
    return [{key: [{role: who, content: wrap(said)} for who, said in zip(roles, pair, strict=True)]} for pair in CLEAN]


ALPACA = [{"instruction": q, "input": "", "output": a} for q, a in CLEAN]
OPENAI = turns("messages", "role", "content", ("user", "assistant"))
SHAREGPT = turns("conversations", "from", "value", ("human", "gpt"))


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
        lines("prompt", "response"),
        CSV.replace("q,a", "prompt,response"),
        ALPACA,
        json.dumps(ALPACA, indent=2),
        json.dumps(SHAREGPT),
        SHAREGPT,
        "prompt;completion\n" + "\n".join(";".join(json.dumps([each]) for each in row["messages"]) for row in OPENAI),
        parquet(ALPACA),
        parquet(SHAREGPT),
        gzip.compress(CSV.encode()),
        turns("messages", "role", "content", ("user", "assistant"), lambda said: [{"type": "text", "text": said}]),
        [
            {"prompt": [{"role": "user", "content": q}], "completion": [{"role": "assistant", "content": a}]}
            for q, a in CLEAN
        ],
    ],
    ids=range(20),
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
        ('[\n{"q": "x", "a": "y"},\n{"q": "x"}]', ':3: it has "q"'),
        ('[\n{"q": "x", "a": "y"},', "the array is not closed"),
        (parquet(ALPACA)[:-20], "Parquet"),
        (gzip.compress(CSV.encode())[:-9], "it cannot be unpacked"),
        ([{"prompt": "x", "chosen": "y", "rejected": "z"}], "does not train on preferences"),
        ([{"q": "What is <image>?", "a": "y", "images": ["1.jpg"]}], 'it has "images"'),
        ("// exported\n" + json.dumps(ALPACA, indent=1), ":1: this is not JSON"),
        ([{"q": "x", "a": "y", "label": 0}], '"label" is 0'),
        ([{"q": "x", "a": "y", "weight": 0.5}], "weight"),
        ([{"instruction": "x", "output": "y", "response": "z"}], 'both "response" and "output"'),
        ([{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}], "trains only on text"),
        ('{"messages": [{"role": "user", "content": "x"}]}', "after it the assistant's answer"),
        ('{"q": "\\ud83d", "a": "y"}', "half of a character"),
        ('{"q":' * 100_000, "nested too deeply"),
        ('q,a\n"two\nlines",y\nWell, why?,z\n', ":4: the row has 3 cells"),
        ('q,a\nx,"open\ny,z\n', ":2: a quote is not closed"),
        ("x,y\n1,2\n", "no line near the top names the columns"),
        (CSV.encode("cp1252"), ":2: the file is not UTF-8"),
        ("q,a\n", "it has no training examples"),
    ],
    ids=range(23),
)
def test_a_bad_line_is_named(data, message):
    with pytest.raises(ConfigError, match=message):
        parsed(data)


def test_columns_name_any_other_fields():
    assert parsed(CSV.replace("q,a", "Frage,Antwort"), columns={"question": "Frage", "answer": "antwort"}) == CLEAN
    preferences = [{"prompt": q, "chosen": a, "rejected": "no"} for q, a in CLEAN]
    assert parsed(preferences, columns={"answer": "chosen"}) == CLEAN
    with pytest.raises(ConfigError, match='it has no "frage", which `columns` names as the question'):
        parsed(ALPACA, columns={"question": "Frage"})


def test_what_is_not_trained_on_is_named():
    rows = [{"q": "x", "a": "y", "id": 7, "source": "wiki"}, {"q": "x", "a": "z", "label": False}]
    assert read(rows).notes == [
        'these fields are ignored: "id", "source"',
        "examples with the label false are left out: 1",
    ]
    mistyped = read([{"q": "x", "a": "y", "context": "z"}], columns={"context": "doc"})
    assert mistyped.notes == ['these fields are ignored: "context"', 'no example has "doc", which `columns` names']
    assert read(rows[:1], ignore_fields=("id", "source")).notes == []
    [note] = read([{"q": "x", "a": "y"}, {"q": "x"}], skip_invalid=True).notes
    assert note.startswith("examples that are not valid are left out: 1, as line 2")


def test_a_small_file_that_unpacks_past_the_limit_is_refused():
    with pytest.raises(ConfigError, match="larger than the limit of 64 MiB"):
        read(gzip.compress(b" " * (64 * 2**20 + 1), 1))
