from pathlib import Path

from tests.support.live import ask

SECRET = "hf_n0b0dyMayS33This"


def test_a_secret_reaches_the_engine_and_nothing_else(live, tmp_path):
    (tmp_path / "token").write_text(f"{SECRET}-2\r\n")
    env = {"HF_TOKEN": {"env": "MY_TOKEN"}, "OTHER": {"file": str(tmp_path / "token")}, "STANDIN_PRINTS": "HF_TOKEN"}
    live.node().model(env=env).model("bad", env=env | {"STANDIN_EXITS": "1"})
    said = [live.apply(code=1, env={"MY_TOKEN": SECRET})]
    got = ask(live.ready())["env"]
    assert (got["HF_TOKEN"], got["OTHER"]) == (SECRET, f"{SECRET}-2")
    said += [
        live.run(*words) for words in (["plan", "--json"], ["observe"], ["status"], ["logs", "m"], ["logs", "bad"])
    ]
    assert "starting [secret]" in said[0].stderr
    texts = [done.stdout + done.stderr for done in said]
    texts += [path.read_text(errors="replace") for path in (tmp_path / "node-a/machines").rglob("*") if path.is_file()]
    texts += [Path(f"/proc/{pid}/cmdline").read_text() for pid in (live.ready()["pid"], live.supervisor(live.ready()))]
    assert not any(SECRET in text for text in texts)


def test_a_missing_secret_is_found_before_any_step(live):
    live.node().model("old").apply()
    del live.models["old"]
    live.model(env={"HF_TOKEN": {"env": "NOT_SET"}})
    assert "NOT_SET" in live.apply(code=1).stderr
    assert live.ready()["model"] == "old"


def test_what_a_user_writes_stays_text(live):
    words = ["$(touch pwned); `id`", "{port}", '{"need": "own"}', "~/x", "a\nb"]
    live.node().model(args=words, env={"ODD": words[0]}).apply()
    engine = ask(live.ready())
    assert engine["argv"][-5:] == words and engine["env"]["ODD"] == words[0]
