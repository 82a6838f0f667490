"""Training data that is not in the repo, and one example as the model will see it."""

import json

import pytest

from llmgw.protocol.datasets import example_files
from llmgw.protocol.errors import Refusal
from tests.support.tools import write_tree
from tests.training.test_masks import LAST_THINKS, TWO


@pytest.mark.parametrize(
    "names, chosen",
    [
        ("README.md data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet data/test.parquet", [1, 2]),
        ("dataset_infos.json alpaca.json", [1]),
        ("all.jsonl validation.jsonl all.csv", [0]),
    ],
)
def test_a_datasets_training_split_is_found(names, chosen):
    assert example_files(names.split(), "it") == [names.split()[at] for at in chosen]


def test_subsets_are_not_mixed():
    with pytest.raises(Refusal, match="add one to its address: de, en"):
        example_files(["en/train.parquet", "de/train.parquet"], "it")


def test_a_dataset_on_the_hub_is_pinned_and_only_its_examples_reach_the_node(live, hub):
    commit = hub.publish("datasets/org/set", {"train.jsonl": b"first", "test.jsonl": b"other", "README.md": b"x"})
    live.cluster["env"] = {"HF_ENDPOINT": hub.url}
    live.node().runtime(command=["sh", "-c", 'cp -L "$LLMGW_DATA"/*.* "$LLMGW_OUTPUT_DIR"'])
    live.job(runtime="r", data="hf://org/set").run("lock")
    assert commit in json.dumps(live.json("lock")["datasets"])
    hub.publish("datasets/org/set", {"train.jsonl": b"second"})
    live.apply("--wait")
    live.run("train", "download", "j", "--out", made := live.root / "made")
    assert {path.name: path.read_text() for path in made.glob("*.jsonl")} == {"train.jsonl": "first"}
    assert not live.plan()["steps"]
    live.run("lock", "--update", "j")
    assert [step["action"] for step in live.plan()["steps"]] == ["train"]


def test_an_example_is_shown_with_its_trained_part_marked(live):
    base = write_tree(live.root / "base", {"chat_template.jinja": LAST_THINKS, "config.json": "{}"})
    live.node().model(replicas=0, source=str(base)).job().files["pairs.jsonl"] = "\n" + json.dumps(TWO)
    assert "user:R|assistant:\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}()B|" in live.run("train", "example", "j").stdout
    shown = live.json("train", "example", "j", "--line", "2")
    assert [part["text"] for each in shown["sequences"] for part in each if part["trained"]] == ["()A|", "()B|"]
    assert "no example of j begins on line 1" in live.run("train", "example", "j", "--line", "1", code=1).stderr
