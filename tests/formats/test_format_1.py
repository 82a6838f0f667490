"""`1/` holds what format 1 stored. It is never edited: every later release must open it whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from llmgw.agent.home import Home
from llmgw.config.load import load
from llmgw.config.snapshot import read_snapshot
from llmgw.control import saved
from llmgw.model.digest import config_digests
from llmgw.model.gateway import key_hash
from llmgw.planner.plan import plan
from llmgw.store.history import History
from llmgw.store.paths import state_dir
from llmgw.store.revoked import remember_revoked
from tests.support.client import post, talk

STORED = Path(__file__).parent / "1"


def test_its_config_lock_file_and_snapshot_still_replace_nothing():
    made = plan(load(STORED / "config"), read_snapshot(STORED / "snapshot.json"))
    assert not made.steps and [(wait.name, wait.code) for wait in made.waiting] == [("bad", "parked")]


def test_its_saved_plan_is_read_and_still_matches_its_config():
    reviewed = saved.read(STORED / "saved-plan.json")
    assert [step.model for step in reviewed.plan.steps] == ["bad", "m"]
    assert reviewed.config == config_digests(load(STORED / "config"))


def test_its_records_on_a_node_are_read(live):
    live.node()
    home = Home.open(live.declared("a")["workdir"], live.cluster["name"])
    shutil.copytree(STORED / "records", home.records, dirs_exist_ok=True)
    snapshot = live.json("observe")
    replicas = {replica["model"]: replica for replica in snapshot["nodes"][0]["replicas"]}
    assert replicas["bad"]["message"] == "the engine exited with code 3" and replicas["m"]["cause"] == "node"
    assert snapshot["record"]["pause"]["reason"] == "sample" and "out of memory" in live.run("logs", "bad").stdout
    live.run("destroy", "--auto-approve")
    assert not live.records()


def test_its_history_is_read():
    History().path.parent.mkdir()
    with closing(sqlite3.connect(History().path)) as database:
        database.executescript((STORED / "history.sql").read_text())
    [apply] = History().latest(9)
    assert (apply["outcome"], [step["result"] for step in apply["steps"]]) == ("failed", ["failed", "done"])


def test_its_job_stays_done_and_served_and_its_requests_and_marks_stand(live, tmp_path):
    live.node().model(engine="vllm", replicas={"min": 0}).runtime(command=["sh", "train.sh"], files=["train.sh"])
    live.job(runtime="r", model="m", serve=True).files["train.sh"] = (STORED / "job/train.sh").read_bytes()
    home = Home.open(live.declared("a")["workdir"], live.cluster["name"])
    shutil.copytree(STORED / "job/node", home.folder, dirs_exist_ok=True)
    shown, seen = live.shown(), live.json("observe")
    assert (shown["state"], shown["curve"], shown["kept_on"]) == ("done", [[1, 0.5]], ["a"])
    assert seen["record"]["served"] == {"j": shown["run"]} and seen["nodes"][0]["slurm"]["drained"]
    assert not live.plan()["steps"] and "trained" in live.run("train", "logs", "j").stdout
    live.run("train", "download", "j", "--out", tmp_path / "out")
    assert (tmp_path / "out/adapter_config.json").read_text() == '{"r": 8}\n'

    live.cluster["gateway"]["keys"] = [{"name": "old", "hash": key_hash("llmgw-sample")}]
    assert "revoked" in post(live.gateway(), talk("hello"), key="llmgw-sample")[1]["error"]["message"]
    shutil.copytree(STORED / "job/store", state_dir(), dirs_exist_ok=True)
    assert remember_revoked("sample", frozenset()) == {key_hash("llmgw-sample")}
