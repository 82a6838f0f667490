import pytest

from llmgw.config.problems import ConfigError
from tests.training.test_data import CSV, lines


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
        ({"columns": {"question": "q", "answer": "Q"}}, '"Q" is named twice'),
        ({"runtime": "r", "data": "/set.csv", "skip_invalid": True}, '"skip_invalid" has no effect here'),
        ({"command": ["x"]}, 'the built-in runtime takes no "command"'),
        ({"runtime": "r", "packages": ["--index-url=x"]}, "a package is pinned"),
        ({"runtime": "r", "initializers": {"dataset": {"storage_uri": "s3://x"}}}, 'needs a "command"'),
        ({"runtime": "r", "serve": True}, '"serve" needs the "model"'),
    ],
)
def test_a_mistake_in_a_job_is_named(site, settings, message):
    with pytest.raises(ConfigError, match=message):
        site.node("a").model("m").runtime(command=["x"]).job(**settings).desired()
