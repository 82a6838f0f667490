"""The fleet page, in a real Chromium."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from llmgw.cli.main import main
from llmgw.model.gateway import key_hash
from tests.cli.test_changes import apply
from tests.gateway.test_keys import new_key
from tests.support.browser import chromium, visit
from tests.support.client import outcome, talk
from tests.support.offline import A100, T4
from tests.support.tools import ROOT, commit, free_port
from tests.training.test_jobs import script

pytestmark = pytest.mark.slow
HOSTILE = """</script><img src=http://192.0.2.1/x onerror=alert(1)><script>alert(2)</script> @SCRIPT@ <!--"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def test_the_page_follows_the_fleet_and_shows_hostile_text_as_text(browser, live, driver):
    live.node(**driver.gpus(A100, A100)).model(gpu={}, gpu_memory_mib=30000)
    losses = (
        """for s in 1 2 3; do echo "{\\"step\\": $s, \\"loss\\": 0.$((9-s))}"; done >>"$LLMGW_PROGRESS_FILE"; hold"""
    )
    sha = script(live, losses, gpu_memory_mib=20000).push(HOSTILE)
    loop = live.controller(gateway=True)
    driver.hold(loop.process.pid, 1, 20000)
    with visit(browser, loop.until("gateway_listening")["url"] + "/") as page:
        expect(page.locator("header")).to_contain_text(f"applied {sha[:7]} {HOSTILE}")
        expect(page.locator(".bar .model")).to_have_text("m")
        expect(page.locator(".bar .job")).to_have_text("j")
        expect(page.locator("#jobs")).to_contain_text("loss 0.80 to 0.60")
        expect(page.locator("#jobs polyline")).to_be_visible()
        bar, part = (page.locator(name).first.bounding_box()["width"] for name in (".bar:has(.model)", ".bar .model"))
        assert part / bar == pytest.approx(30000 / 81920, abs=0.01)

        live.model("crash", env={"STANDIN_EXITS": "3", "STANDIN_PRINTS": "WORDS", "WORDS": HOSTILE})
        live.model("huge", gpu={"min_memory_gb": 200}).push()
        expect(page.locator("#models")).to_contain_text("1 node has smaller GPUs")
        expect(page.locator(".bar .foreign")).to_contain_text("python")
        page.locator("#models summary", has_text="crash").click()
        expect(page.locator("#models pre").first).to_contain_text(HOSTILE)
        page.locator("#history summary", has_text=HOSTILE).last.click()
        expect(page.locator("#history")).to_contain_text("1 replica wanted, none running")

        live.cluster["nodez"] = HOSTILE
        expect(page.locator("header")).to_contain_text(f"newest {live.push()[:7]}")
        expect(page.locator("header")).to_contain_text('no setting named "nodez"')
        assert page.locator("img").count() == 0 and page.locator("script").count() == 2
        loop.stop()
        expect(page.locator("#trouble")).to_contain_text("The gateway cannot be reached")
        expect(page.locator("header .row .tag")).to_have_text("unknown")


def test_a_rejected_folder_is_not_in_sync(browser, live):
    loop = live.node().model().controller(gateway=True)
    with visit(browser, loop.until("gateway_listening")["url"] + "/") as page:
        expect(page.locator("header .good")).to_have_text("in sync")
        live.cluster["nodez"] = 1
        live.write()
        expect(page.locator("header")).to_contain_text('no setting named "nodez"')
        expect(page.locator("header .row .tag")).to_have_text("degraded")
        assert "the newest" not in page.locator("header").inner_text()


def test_the_header_names_the_newest_commit_and_the_one_that_runs(browser, live):
    first = live.node().model().push("First")
    loop = live.controller(gateway=True)
    with visit(browser, loop.until("gateway_listening")["url"] + "/") as page:
        header = page.locator("header")
        expect(header).to_contain_text(", the newest")
        live.run("pause")
        second = live.model("slow", env={"STANDIN_LOADS": "600"}).push("Second")
        expect(header).to_contain_text(f"newest {second[:7]}")
        assert ", the newest" not in header.inner_text()
        live.run("resume")
        expect(header).to_contain_text(f"applying {second[:7]} Second, the newest")
        live.cluster["nodez"] = 1
        expect(header).to_contain_text(f"newest {live.push()[:7]}")
        assert f"applied {first[:7]}" in header.inner_text() and f"applying {second[:7]}" in header.inner_text()


def test_from_elsewhere_the_page_needs_an_operators_key(browser, live):
    key = new_key(live.node(), "ops", "--operator")
    url, proxied = live.gateway().url + "/", {"extra_http_headers": {"X-Forwarded-For": "192.0.2.1"}}
    with visit(browser, url, http_credentials={"username": "any", "password": key}, **proxied) as page:
        expect(page.locator("h1")).to_have_text(live.cluster["name"])
    with visit(browser, url, http_credentials={"username": "any", "password": "guess"}, **proxied) as page:
        assert page.locator("h1").count() == 0


def test_the_page_says_how_to_call_a_model_shows_usage_and_load_and_keeps_the_focus(browser, live, driver):
    live.cluster["gateway"]["teams"] = {"bio": {"tokens_per_day": 5000, "models": ["tiny"]}}
    live.node("secret-node", **driver.gpus(A100)).model(
        "tiny", gpu={}, gpu_memory_mib=2000, env={"STANDIN_HOLDS": "100"}
    )
    live.model("other").models["tiny"]["aliases"] = ["llama3.1:8b"]
    key, neighbour = new_key(live, "ci", "--team", "bio"), new_key(live, "neighbour")
    live.apply()
    gateway = live.gateway()
    with visit(browser, gateway.url + "/") as page:
        expect(page.locator(".gpu .small .model")).to_have_text("tiny")
        expect(page.locator(".gpu .load")).to_have_text("87%, 41 °C")
        expect(page.locator("#models")).to_contain_text("also called llama3.1:8b")
        page.locator("#connect select").select_option("llama3.1:8b")
        called = subprocess.run(
            page.locator("#connect pre").inner_text(), shell=True, env={"API_KEY": key}, capture_output=True, check=True
        )
        assert b"Hello" in called.stdout and outcome(gateway, neighbour, model="other") == 200
        expect(page.locator("#usage tr", has_text="bio").locator("td")).to_have_text(
            ["bio", "ci", "tiny", "1", "4", "1", "4"]
        )
        page.locator("#models summary", has_text="tiny").focus()
        live.model("added", 0).write()
        live.apply()
        expect(page.locator("#models")).to_contain_text("added")
        expect(page.locator("#models summary", has_text="tiny")).to_be_focused()
    as_user = {"http_credentials": {"username": "any", "password": key}, "extra_http_headers": {"Forwarded": "for=x"}}
    with visit(browser, gateway.url + "/", **as_user) as page:
        expect(page.locator("header")).to_contain_text("The team bio: 4 of 5,000 tokens used today")
        expect(page.locator("#models h3")).to_have_text(["tiny"])
        expect(page.locator("#usage td")).to_have_text(["tiny", "1", "4", "1", "4"])
        assert [page.request.get(f"{gateway.url}/{name}").status for name in ("fleet.json", "activity.json")] == [
            401
        ] * 2
        shown = page.locator("body").inner_text() + page.request.get(f"{gateway.url}/key.json").text()
        assert not re.search("secret-node|other|neighbour", shown)


def test_a_web_page_of_an_allowed_origin_can_stream_an_answer(browser, live):
    key, port = new_key(live.node().model(), "web"), free_port()
    live.cluster["gateway"] |= {"listen": f"127.0.0.1:{port}", "cors": [f"http://localhost:{port}"]}
    live.apply()
    url, request = f"{live.gateway().url}/v1/chat/completions", json.dumps(talk("hello", stream=True))
    with browser.new_context() as context:
        (page := context.new_page()).goto(f"http://localhost:{port}/healthz")
        script = """async ([url, key, body]) => {
            const answer = await fetch(url, {method: "POST", body, headers: {Authorization: `Bearer ${key}`}});
            return [answer.headers.get("X-Request-Id"), await answer.text()]; }"""
        id, text = page.evaluate(script, [url, key, request])
    assert id.startswith("req_") and text.endswith("[DONE]\n\n")


def test_a_plan_is_one_file_with_the_fleet_before_and_after(browser, site, tmp_path):
    commit(site.node("a", A100).model("m").write(), HOSTILE)
    assert site.cli("plan", "--html", tmp_path / "plan.html") == 0
    with visit(browser, f"file://{tmp_path}/plan.html") as page:
        expect(page.locator("header")).to_contain_text(HOSTILE)
        expect(page.locator(".bar .model")).to_have_text("m")
        page.get_by_role("button", name="Before").click()
        expect(page.locator(".bar")).to_have_text("80 GiB free")
        expect(page.locator("#steps")).to_contain_text("a GPU 0")


def test_a_plan_shows_old_and_new_values_and_the_changes_that_start_nothing(browser, site, tmp_path):
    site.cluster["gateway"] = {"keys": [{"name": name, "hash": key_hash(name)} for name in ("ci", "bio")]}
    apply(site.node("a", A100, A100).model("m", args=["--old"]))
    site.profile("m")["args"] = ["<img src=x>"]
    site.cluster["gateway"]["keys"].pop()
    assert site.cli("plan", "--html", tmp_path / "plan.html") == 0
    with visit(browser, f"file://{tmp_path}/plan.html") as page:
        expect(page.locator("#steps")).to_contain_text('args: ["--old"] -> ["<img src=x>"]')
        expect(page.locator("#changes .row")).to_have_text('API key "bio"is removed')
        expect(page.locator("header")).to_contain_text("1 change to the settings")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_in_either_scheme(browser, tmp_path, scheme):
    example = ROOT / "examples/mixed-fleet"
    main(
        [
            "plan",
            "-C",
            str(example),
            "--observed",
            str(example / "snapshot.json"),
            "--html",
            str(tmp_path / "plan.html"),
        ]
    )
    with visit(
        browser, f"file://{tmp_path}/plan.html", color_scheme=scheme, viewport={"width": 360, "height": 740}
    ) as page:
        expect(page.locator(".tile")).to_have_count(7)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        red = int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].partition(",")[0])
        assert (red > 128) == (scheme == "light")


def test_a_thousand_nodes_can_be_searched_and_filtered(browser, site, tmp_path):
    for number in range(1000):
        site.node(f"n{number:03}", *[T4 if number % 2 else A100] * 4, labels={"room": f"r{number % 100}"})
    site.model("m", 3900).disconnect("n777")
    site.cli("plan", "--html", tmp_path / "plan.html")
    with visit(browser, f"file://{tmp_path}/plan.html") as page:
        expect(page.locator(".tile h3").first).to_have_text("n777")
        assert page.locator("*").count() < 5000
        page.get_by_label("Search").fill("room=r42 a100")
        expect(page.locator(".tile")).to_have_count(10)
        page.get_by_label("Search").fill("start n998")
        expect(page.locator("#steps .step").first).to_contain_text("n998 GPU")
        page.get_by_label("Search").fill("")
        page.get_by_role("button", name="Needs attention").click()
        expect(page.locator(".tile")).to_have_count(1)
