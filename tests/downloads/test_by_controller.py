import socket
import threading
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from llmgw.agent.prepare.hub import Hub as HubClient
from llmgw.agent.web import basic
from llmgw.control.relay import proxy
from tests.standins.hub import Hub
from tests.standins.proxy import Proxy
from tests.support.live import ask
from tests.support.tools import eventually

WEIGHTS = b"GGUF" + bytes(range(256)) * 12000
SOURCE, TOKEN = "hf://org/tiny", "hf_only_for_the_controller"


def test_a_host_that_cannot_reach_the_hub_gets_gated_weights_and_never_the_token(lab):
    with lab.desk.submit(Hub).result() as hub:  # on the controller's loopback
        hub.publish("org/tiny", {"w.gguf": WEIGHTS})
        hub.token, env = TOKEN, {"TOKEN": TOKEN}
        lab.cluster["env"] = hub.env | {"HF_TOKEN": {"env": "TOKEN"}}
        lab.host("a").model(source=SOURCE)
        assert "weights.fetch: controller" in lab.run("doctor", code=1, env=env).stdout
        lab.cluster["weights"] = {"fetch": "controller"}
        assert "it reaches the 1 source" in lab.run("doctor", code=None, env=env).stdout
        lab.apply(env=env)
    assert [path.read_bytes() for path in lab.root.glob("node-a/weights/*/w.gguf")] == [WEIGHTS]
    look = "grep -rlsa {} /proc/[0-9]*/environ " + f"{lab.root}/node-a/machines -D skip"
    assert lab.shell("a", look.format("HF_ENDPOINT")) and not lab.shell("a", look.format(TOKEN))
    assert not lab.shell("a", "pgrep -f 'llmgw-rela[y]'")


def by_controller(live, hub):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    live.cluster |= {"download_env": hub.env, "weights": {"fetch": "controller"}}
    return live.node().model(source=SOURCE)


def test_the_next_apply_resumes_a_download_whose_controller_was_killed(live, hub):
    hub.rate, hub.connections = 1e6, threading.Semaphore(1)
    apply = by_controller(live, hub).spawn("apply", "--auto-approve")
    eventually(lambda: hub.sent > 1_000_000, 60)
    apply.kill()
    hub.rate, hub.connections = None, threading.Semaphore(100)
    eventually(lambda: "waiting for the controller" in live.replicas()[0].get("message", ""), 60)
    live.apply()
    assert live.ready().get("attempt", 1) == 1 and hub.sent < 2 * len(WEIGHTS)


def test_the_hubs_refusal_and_the_controllers_own_failure_reach_the_operator(live, hub):
    hub.token = TOKEN
    assert "answers 401 for org/tiny" in by_controller(live, hub).run("prefetch", code=1).stdout
    live.profile("m")["env"] = {"HF_TOKEN": {"env": "TOKEN"}}
    assert "TOKEN, which is not set on this controller" in live.run("prefetch", code=1).stdout
    live.apply(env={"TOKEN": TOKEN})
    assert "HF_TOKEN" not in ask(live.ready())["env"]


def test_the_controller_goes_through_the_sites_proxy(live, hub):
    with Proxy({"hub.example.org": hub.url}, "me:pass") as site:
        by_controller(live, hub).cluster["download_env"] = {"HF_ENDPOINT": "http://hub.example.org"} | site.env
        live.run("prefetch")
    assert hub.sent == len(WEIGHTS)


@pytest.fixture
def relayed(hub):
    """Sends one request to a node's proxy on the controller."""
    hub.publish("org/tiny", {"w.gguf": b"GGUF"})
    site = SimpleNamespace(password="pw", may_fetch=True, env=dict, names=lambda host, port: False)
    site.hub = lambda repo: HubClient(hub.env | {"HF_TOKEN": TOKEN})

    def request(method, url, password="pw", then=None):
        with closing(HTTPConnection("relay")) as connection:
            connection.sock, theirs = socket.socketpair()
            threading.Thread(target=proxy.serve, args=(site, theirs), daemon=True).start()
            connection.request(method, url, headers={"Proxy-Authorization": basic(f"llmgw:{password}")})
            if not then:
                return connection.getresponse().status
            with connection.sock.makefile("rb", buffering=0) as stream:
                assert b" 200 " in stream.readline() and stream.readline() == b"\r\n"
            connection.sock.sendall(then)
            return int(connection.sock.makefile("rb").readline().split()[1])

    request.site = site
    return request


REVISION = "/api/models/org/tiny/revision/main"


def test_the_token_is_used_only_for_downloads_and_only_with_the_password(relayed, hub):
    assert relayed("GET", f"http://hub.llmgw.invalid{REVISION}") == 200
    assert relayed("GET", f"http://hub.llmgw.invalid{REVISION}", "guess") == 407
    assert relayed("POST", f"http://hub.llmgw.invalid{REVISION}") == 403
    for path in "/api/whoami-v2", f"/org/tiny/resolve/{'0' * 40}/../../../../api/whoami-v2", "@other.example.org/":
        assert relayed("GET", f"http://hub.llmgw.invalid/{path.lstrip('/')}") == 403
    relayed.site.may_fetch = False
    assert relayed("GET", f"http://hub.llmgw.invalid{REVISION}") == 403
    assert [request[2] for request in hub.requests] == [f"Bearer {TOKEN}"]


def test_the_controllers_own_ports_are_out_of_reach_unless_the_config_names_them(relayed, hub):
    assert relayed("GET", hub.url + REVISION) == relayed("CONNECT", hub.url[7:]) == 403 and not hub.requests
    assert all(map(proxy.is_local, ["169.254.1.1", "::ffff:127.0.0.1", "::1", "0.0.0.0"]))
    relayed.site.names = lambda host, port: f"http://{host}:{port}" == hub.url
    assert relayed("GET", hub.url + REVISION) == 200
    assert relayed("CONNECT", hub.url[7:], then=f"GET {REVISION} HTTP/1.0\r\n\r\n".encode()) == 200


def test_an_installs_requests_go_through_the_sites_proxy_with_its_login(relayed, hub):
    with Proxy({"index.example.org": hub.url}, "me:pass") as site:
        relayed.site.env, relayed.site.names = lambda: site.env, lambda host, port: True
        assert relayed("GET", f"http://index.example.org{REVISION}") == 200
        assert relayed("CONNECT", "index.example.org:443", then=f"GET {REVISION} HTTP/1.0\r\n\r\n".encode()) == 200
