"""A run that the first release made of data that it misread."""

import json

import pytest

from llmgw.model.training import JobState
from tests.planner.test_jobs import finish

GOOD = {"prompt": "Q", "completion": "A"}


def ran_as(site, rows):
    """The first release made the same run of `rows` as of a file without what it overlooked."""
    site.node("a").model("m", 0).job(serve=True).files["pairs.jsonl"] = json.dumps(GOOD)
    site.apply()
    site.files["pairs.jsonl"] = "\n".join(map(json.dumps, rows))
    return next(iter(site.snapshot.cluster_state.runs))


@pytest.mark.parametrize("more", [{"context": "C"}, {"completion": "  A\n"}, {"label": False}, {"label": 0}])
def test_it_trains_on_with_a_warning(site, more):
    ran_as(site, [GOOD | more])
    plan = site.plan()
    assert not plan.steps and any("keeps the run that an earlier release made" in each for each in plan.warnings)


def test_it_keeps_its_adapter_until_the_data_is_edited(site):
    run = ran_as(site, [GOOD])
    finish(site)
    site.files["pairs.jsonl"] = json.dumps(GOOD | {"context": "C"})
    assert not site.apply().steps and site.snapshot.cluster_state.runs[run].state is JobState.DONE
    site.files["pairs.jsonl"] = json.dumps(GOOD | {"context": "C", "completion": "B"})
    assert site.apply().one("train").run != run and site.snapshot.cluster_state.served == {"j": run}


def test_without_such_a_run_data_that_is_now_refused_starts_none(site):
    site.node("a").model("m", 0).job().files["pairs.jsonl"] = json.dumps(GOOD | {"label": 0})
    assert not site.plan().steps and 'pairs.jsonl:1: "label" is 0' in site.plan().wait("j", "failed").reason


def test_a_retry_trains_on_what_the_data_means(live):
    live.node().runtime(command=["sh", "-c", 'cp pairs.jsonl "$LLMGW_OUTPUT_DIR"'])
    live.job(runtime="r", data="pairs.jsonl").files["pairs.jsonl"] = json.dumps(GOOD)
    live.apply("--wait")
    first, live.files["pairs.jsonl"] = live.shown()["run"], json.dumps(GOOD | {"context": "the library"})
    assert "No steps" in live.apply("--wait").stdout and live.shown()["run"] == first
    live.run("train", "retry", "j")
    live.apply("--wait")
    live.run("train", "download", "j", "--out", live.root / "made")
    assert live.shown()["run"] != first and "the library" in (live.root / "made/pairs.jsonl").read_text()
    assert not live.plan()["warnings"]
