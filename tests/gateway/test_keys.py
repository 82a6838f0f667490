import base64
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from llmgw.config.problems import ConfigError
from tests.support.client import client, http, metric, post, talk
from tests.support.tools import eventually


def new_key(live, name, *args):
    made = live.json("key", "new", name, *args)
    live.cluster["gateway"].setdefault("keys", []).append(made["entry"])
    return made["key"]


def status(gateway, key, model="m"):
    return post(gateway, talk("hello", model), key=key)[0]


def test_a_key_has_its_models_a_rate_limit_and_an_expiry(live):
    live.node().model().model("n")
    narrow, slow = new_key(live, "narrow", "--model", "m"), new_key(live, "slow", "--requests-per-minute", "2")
    old = new_key(live, "old", "--expires", "1s")
    live.apply()
    gateway = live.gateway()
    assert [status(gateway, key) for key in (None, "guess", narrow)] == [401, 401, 200] and status(
        gateway, narrow, "n"
    ) == 403
    assert [model.id for model in client(gateway, narrow).models.list()] == ["m"]
    assert [status(gateway, slow), status(gateway, slow, "n")] == [200, 200]
    refused = http(gateway, body=talk("hello"), key=slow)
    assert refused.status == 429 and 1 <= int(refused.headers["Retry-After"]) <= 30
    eventually(lambda: status(gateway, old) == 401)
    assert metric(gateway, "errors_total", key="slow", code="rate_limit_exceeded") == 1
    assert narrow not in (live.folder / "cluster.yaml").read_text() + gateway.log.read_text()


def test_the_queue_is_counted_by_key(live):
    live.cluster["gateway"]["max_per_replica"] = 1
    live.node().model(env={"STANDIN_RESUME": str(live.root / "resume")})
    first, second = new_key(live, "first"), new_key(live, "second")
    live.apply()
    gateway = live.gateway()
    with ThreadPoolExecutor(1) as pool, http(gateway, body=talk("a wait", stream=True), key=first) as response:
        waiting = pool.submit(status, gateway, second)
        eventually(lambda: metric(gateway, "queued", model="m", key="second") == 1)
        assert metric(gateway, "queued", key="first") == 0
        (live.root / "resume").touch()
        assert response.read().endswith(b"[DONE]\n\n") and waiting.result() == 200
    assert metric(gateway, "queued") == 0


def test_a_key_is_removed_by_commit_or_revoked_at_once_with_git_down_and_no_revert_brings_it_back(live, tmp_path):
    first, second = new_key(live.node().model(), "first"), new_key(live, "second")
    live.push()
    live.apply()
    gateway, both = live.gateway(), list(live.cluster["gateway"]["keys"])
    live.cluster["gateway"]["keys"].pop(0)
    live.push()
    eventually(lambda: status(gateway, first) == 401)
    live.folder.rename(tmp_path / "away")
    live.run("key", "revoke", "second")
    eventually(lambda: status(gateway, second) == 401)
    assert (
        status(live.gateway(), first) == 401
    )  # a gateway that starts now does not go back to the applied commit's keys
    (tmp_path / "away").rename(live.folder)
    live.cluster["gateway"]["keys"] = both
    live.push()
    eventually(lambda: status(gateway, first) == 200)
    assert status(gateway, second) == status(live.gateway(state_dir="empty"), second) == 401
    live.cluster["gateway"]["keys"] = []
    live.push()
    eventually(lambda: status(gateway, first) == status(gateway, None) == 401)


def test_the_operators_routes_need_an_operators_key_from_anywhere_but_this_machine(live):
    user, operator = new_key(live.node(), "user"), new_key(live, "ops", "--operator")
    gateway, basic = live.gateway(), "Basic " + base64.b64encode(f"any:{operator}".encode()).decode()
    assert http(gateway, "/metrics").status == 200
    for outside in {"Host": "rebound.example.org"}, {"X-Forwarded-For": "192.0.2.1"}:
        assert [http(gateway, "/metrics", key=key, **outside).status for key in (None, user, operator)] == [
            401,
            401,
            200,
        ]
        assert http(gateway, "/metrics", Authorization=basic, **outside).status == 200


def test_with_no_keys_it_listens_on_loopback_only(live):
    assert "loopback only" in live.node().run("gateway", "--listen", "0.0.0.0:0", code=1).stderr
    live.cluster["gateway"]["listen"] = "0.0.0.0:8080"
    assert "loopback only" in live.run("validate", code=1).stderr


def test_the_entry_that_is_printed_is_valid_and_a_key_pasted_as_its_hash_is_not_repeated(site, capsys):
    assert site.node("a").cli("key", "new", "ci", "--model", "m: x", "--expires", "90d") == 0
    output = capsys.readouterr().out
    site.cluster |= yaml.safe_load(output[output.index("gateway:") :])
    assert site.desired().gateway.keys[0].models == ("m: x",)
    key = site.cluster["gateway"]["keys"][0]["hash"] = re.search(r"llmgw-\S+", output)[0]
    with pytest.raises(ConfigError, match="no secret any more") as refusal:
        site.desired()
    assert key not in str(refusal.value)
