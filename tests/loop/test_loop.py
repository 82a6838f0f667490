import hmac
import json
import shutil
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.live import kill
from tests.support.sshd import make_key
from tests.support.tools import commit, eventually, git, running


def applied(live, *args, **options):
    sha = live.push()
    controller = live.controller(*args, **options)
    controller.until("applied", sha)
    return controller


def http(url, body=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def test_a_long_download_holds_up_nothing_and_a_newer_commit_supersedes_it(live, hub):
    hub.publish("org/big", {"w.gguf": b"GGUF"})
    controller = applied(live.node(env=hub.env).model())
    old = live.ready()
    hub.flowing.clear()
    live.model(source="hf://org/big").push()
    eventually(hub.downloads)
    live.model("other").push()
    controller.until("step_ended", "start other")
    controller.until("applied", live.model().push("Go back"))
    assert old in live.replicas() and len(live.replicas()) == 2


def test_with_the_remote_gone_the_last_good_commit_is_reconciled_across_a_restart(live):
    controller = applied(live.node().model())
    live.folder.rename(live.root / "away")
    controller.until("fetch_failed")
    controller.stop()
    kill(live.ready()["pid"])
    live.controller().until("step_ended", "done")
    status = live.run("status")
    assert (
        "fetch failed: " in status.stdout and "1 of 1 ready" in status.stdout and "cannot be fetched" in status.stderr
    )


def test_a_commit_without_the_path_changes_nothing(live):
    live.node().model().write()
    repo = live.root / "repo"
    shutil.copytree(live.folder, repo / "site")
    live.source = f"file://{repo}"
    commit(repo)
    controller = live.controller("--path", "site")
    controller.until("applied")
    shutil.rmtree(repo / "site")
    controller.until("commit_rejected", f"{commit(repo)} is rejected: --path site is not a folder")
    assert len(live.records()) == 1


def test_a_force_push_is_followed_and_logged(live):
    controller = applied(live.node().model())
    live.model(replicas=2).write()
    git(live.folder, "commit", "-a", "--amend", "-m", "Rewritten")
    controller.until("applied", git(live.folder, "rev-parse", "HEAD"))
    assert controller.events("fetched", "force-push") and len(live.replicas("ready")) == 2


def test_a_commit_that_makes_the_nodes_unreachable_can_be_fixed_by_the_next(live, sshd):
    controller = applied(live.node(via=sshd).model())
    live.declared("a")["ssh"] = sshd.settings | {"user": "no-such-user"}
    assert "no-such-user" in controller.until("commit_rejected", live.push())["message"]
    live.declared("a")["ssh"] = sshd.settings
    controller.until("applied", live.model(replicas=2).push())


@pytest.mark.parametrize("setting", ["identity_file", "known_hosts"])
def test_a_controller_that_has_lost_every_node_gets_them_back_by_a_commit_of_key_files(live, sshd, setting):
    controller = applied(live.node(via=sshd).model())
    first, rotated = live.ready()["id"], sshd.folder / "rotated"
    if setting == "identity_file":
        (sshd.folder / "authorized").write_text(make_key(rotated) + "\n")
    else:
        sshd.known_hosts.rename(rotated)
        sshd.known_hosts.write_text(f"{sshd.name} {make_key(sshd.folder / 'another-host')}\n")
    for agent in sshd.agents():
        kill(agent)
    controller.until("role", "no node is reachable")
    live.declared("a")["ssh"] = sshd.settings | {setting: str(rotated)}
    controller.until("applied", live.model(replicas=2).push())
    assert first in [replica["id"] for replica in live.replicas("ready")]


def test_a_mass_stop_awaits_approval(live):
    controller = applied(live.node().model("a").model("b").model("c"))
    del live.models["a"], live.models["b"]
    sha = live.push()
    assert "2 of the 3 served models" in controller.until("commit_held", sha)["message"]
    assert "awaiting approval: " in live.run("status").stdout and "llmgw approve" in live.plan()["warnings"][0]
    kill(next(replica["pid"] for replica in live.replicas() if replica["model"] == "a"))
    controller.until("step_ended", "start a-", number=2)  # the previous commit is still reconciled
    assert "is " + sha in live.run("approve", "0000000", code=1).stderr
    live.run("approve", sha[:7])
    controller.until("applied", sha)
    assert [replica["model"] for replica in live.replicas()] == ["c"]


def test_a_commit_that_renames_the_cluster_is_rejected(live):
    controller = applied(live.node().model())
    name, live.cluster["name"] = live.cluster["name"], "another"
    controller.until("commit_rejected", live.push())
    live.cluster["name"] = name
    assert not list(live.root.glob("node-a/machines/*/another"))


def test_a_node_that_leaves_the_config_with_replicas_is_reported_until_it_is_forgotten(live):
    controller = applied(live.node("a").node("b").model(replicas=2))
    live.cluster["nodes"].pop()
    controller.until("applied", live.push())
    assert controller.events("warning", "b is not in cluster.yaml") and "removed" in live.run("status").stdout
    live.run("node", "forget", "b")
    assert not live.plan()["warnings"]


def test_pause_lets_a_person_apply_with_git_down_and_resume_goes_back_to_git(live):
    controller = applied(live.node().model())
    url, away = live.source, live.folder.rename(live.root / "away")
    live.run("pause", "--reason", "hotfix")
    live.source = str(live.root / "by-hand")
    live.folder = live.root / "by-hand"
    live.model(replicas=2).write()
    live.apply()
    assert "paused by" in live.run("status").stdout and "(hotfix)" in live.plan()["warnings"][0]
    live.source = url
    live.run("resume")
    controller.until("standstill", "folder-")
    assert len(live.replicas("ready")) == 2
    away.rename(live.root / "config")
    eventually(lambda: len(live.replicas()) == 1)


@pytest.mark.parametrize("with_controller", [True, False], ids=["by the controller", "by itself"])
def test_a_drain_returns_when_the_node_is_empty_with_git_down(live, with_controller):
    controller = applied(live.node("a").node("b").model())
    old = live.ready()
    if not with_controller:
        controller.stop()
    live.folder.rename(live.root / "away")
    assert "safe to reboot" in live.run("node", "drain", "a", "--wait", "--reason", "new fans").stdout
    assert not running(old["pid"]) and live.ready()["node"] == "b" and "(new fans)" in live.run("status").stdout
    live.run("node", "undrain", "a")
    assert not live.json("status")["drains"]


def sign(live, key):
    live.write()
    git(
        live.folder,
        "-c",
        "gpg.format=ssh",
        "-c",
        f"user.signingKey={key}",
        "commit",
        "-a",
        "-S",
        "--allow-empty",
        "-m",
        "Signed",
    )
    return git(live.folder, "rev-parse", "HEAD")


def test_only_commits_signed_by_a_listed_key_are_applied(live):
    (live.root / "signers").write_text(f"ops@example.org {make_key(live.root / 'trusted')}\n")
    make_key(live.root / "other")
    live.node().model().push()
    controller = live.controller("--signers", live.root / "signers")
    controller.until("standstill", "is not signed")
    controller.until("applied", sign(live, live.root / "trusted"))
    controller.until("commit_rejected", live.model(replicas=2).push())
    controller.until("commit_rejected", sign(live, live.root / "other"))
    assert len(live.replicas()) == 1


def test_a_webhook_with_the_secret_wakes_the_controller_and_metrics_and_health_are_served(live):
    controller = applied(live.node().model(), "--interval", "1h", env={"LLMGW_WEBHOOK_SECRET": "s3cret"})
    sha = live.model(replicas=2).push()
    signature = "sha256=" + hmac.new(b"s3cret", b"{}", "sha256").hexdigest()
    wrong = [{}, {"X-Gitlab-Token": "guess"}, {"X-Hub-Signature-256": signature}]
    assert [http(f"{controller.url}/webhook", b"{ }", **headers)[0] for headers in wrong] == [
        403
    ] * 3 and not controller.events("fetched", sha)
    assert http(f"{controller.url}/webhook", b"{}", **{"X-Hub-Signature-256": signature})[0] == 202
    controller.until("applied", sha)
    eventually(lambda: 'llmgw_replicas_ready{model="m"} 2.0' in http(f"{controller.url}/metrics")[1])
    assert http(f"{controller.url}/healthz") == (200, '{"healthy": true, "role": "active"}')
    assert http(f"{controller.url}/webhook", b"", **{"X-Gitlab-Token": "s3cret"})[0] == 202


def test_trouble_is_posted_once_to_the_notification_url(live):
    posted = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["event"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        live.policy(park_after=2)
        live.node().model(env={"STANDIN_EXITS": "1"}).push()
        controller = live.controller(env={"LLMGW_NOTIFY_URL": f"http://127.0.0.1:{server.server_port}/s3cret"})
        controller.until("model_parked")
        live.cluster["typo"] = 1
        live.push()
        eventually(lambda: "commit_rejected" in posted)
        server.shutdown()
    assert sorted(posted) == ["commit_rejected", "model_parked", "model_short", "step_failed", "step_failed"]
    assert "s3cret" not in controller.log.read_text()
    assert {apply["outcome"] for apply in live.json("history")["applies"]} == {"failed"}


def test_the_snapshot_is_published_to_a_file(live):
    applied(live.node().model(), "--publish-file", live.root / "seen.json")
    eventually(lambda: (live.root / "seen.json").exists() and '"ready"' in (live.root / "seen.json").read_text())
    assert live.run("plan", "--observed", "seen.json").stdout.endswith("No changes.\n")
