import random
import socket
import ssl

import pytest

from llmgw.agent.part import Part
from llmgw.agent.relay.serving import PeerServer, tls
from llmgw.control.relay.credentials import new_credentials
from llmgw.control.relay.tracker import Tracker
from llmgw.protocol.downloads import BLOCK_HEADER, MISSING
from llmgw.protocol.framing import frame
from tests.support.tools import eventually

WEIGHTS = b"GGUF" + random.Random(1).randbytes(6_000_000)
SOURCE = "hf://org/tiny"


def with_peers(live, hub, names, **weights):
    hub.publish("org/tiny", {"w.gguf": WEIGHTS})
    live.cluster |= {"download_env": hub.env, "weights": {"peers": True, **weights}}
    for name in names:
        live.node(name)
    return live.model(source=SOURCE)


def copies(live):
    files = live.root.glob("node-*/weights/*/w.gguf")
    return {path.parents[2].name.removeprefix("node-"): path.read_bytes() == WEIGHTS for path in files}


@pytest.mark.parametrize("fetch", ["node", "controller"])
def test_nodes_that_start_together_take_one_copy_from_the_hub(live, hub, fetch):
    hub.rate = 400_000
    with_peers(live, hub, "abcd", fetch=fetch).model(source=SOURCE, replicas=4).models["m"]["spread"] = "node"
    live.apply()
    assert copies(live) == dict.fromkeys("abcd", True) and hub.sent == len(WEIGHTS)


def test_a_controller_has_a_later_node_copy_from_one_that_has_finished(live, hub):
    with_peers(live, hub, "ab").run("prefetch", "--node", "a")
    live.model(source=SOURCE, replicas=2).models["m"]["spread"] = "node"
    live.push()
    live.controller()
    eventually(lambda: len(live.replicas("ready")) == 2, 60)
    assert copies(live) == dict.fromkeys("ab", True) and hub.sent == len(WEIGHTS)


@pytest.mark.parametrize("damage", [bytes(len(WEIGHTS)), WEIGHTS[:1000], None], ids=["wrong", "short", "gone"])
def test_a_peer_that_lies_costs_a_retry(live, hub, damage):
    with_peers(live, hub, "abcd").run("prefetch", "--node", "a")
    [file] = live.root.glob("node-a/weights/*/w.gguf")
    file.write_bytes(damage) if damage else file.unlink()
    hub.sent = 0
    live.run("prefetch", "--node=b", "--node=c", "--node=d")
    assert copies(live).items() >= dict.fromkeys("bcd", True).items() and hub.sent <= 1.2 * len(WEIGHTS)


def test_over_ssh_the_others_finish_when_the_node_that_asks_the_hub_dies(lab):
    with lab.hub() as hub:
        hub.publish("org/tiny", {"w.gguf": WEIGHTS})
        lab.cluster |= {"download_env": hub.env, "weights": {"peers": True}}
        lab.host("a").host("b").host("c").model(source=SOURCE)
        hub.flowing.clear()
        prefetch = lab.spawn("prefetch")
        eventually(lambda: len([*lab.root.glob("node-*/weights/*/.w.gguf.part")]) == 3 and hub.downloads(), 60)
        [first] = [name for name in "abc" if lab.shell(name, f"ss -Htn dst {hub.url[7:]}")]
        lab.reboot(first)
        hub.flowing.set()
        assert prefetch.wait(90) == 1
    assert copies(lab) == {name: True for name in "abc" if name != first} and hub.sent <= 1.2 * len(WEIGHTS)


def test_a_node_that_reaches_no_peer_asks_the_hub(live, hub):
    with_peers(live, hub, "ab").declared("a")["address"] = "255.255.255.255"
    live.run("prefetch", "--node", "a")
    live.run("prefetch")
    assert copies(live) == dict.fromkeys("ab", True) and hub.sent == 2 * len(WEIGHTS)


def test_only_a_holder_of_the_certificate_reads_weights_and_nothing_but_weights(tmp_path):
    (tmp_path / "weights/entry").mkdir(parents=True)
    for name in "weights/entry/w.gguf", "weights/entry/.llmgw.json", "private":
        (tmp_path / name).write_bytes(b"GGUF")
    credentials = new_credentials()
    port = PeerServer(tmp_path / "weights", credentials).port

    def read(context, name="entry/w.gguf"):
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30)) as connection:
            connection.sendall(frame({"file": name, "start": 0, "size": 4}).lstrip())
            return connection.makefile("rb").read()

    assert read(tls(credentials, server=False)) == BLOCK_HEADER.pack(4) + b"GGUF"
    for name in "../private", str(tmp_path / "private"), "entry/.llmgw.json":
        assert read(tls(credentials, server=False), name) == BLOCK_HEADER.pack(MISSING)
    for stranger in tls(new_credentials(), server=False), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT):
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        try:
            assert read(stranger) == b""
        except OSError as error:
            assert isinstance(error, ssl.SSLError | ConnectionError)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_nodes_report_no_node_ever_waits_for_itself(seed):
    chance, tracker, nodes, sources = random.Random(seed), Tracker(), list("abcdefgh"), {}
    for node in nodes:
        sources[node] = tracker.refer(node, "f", "", nodes, [])
    assert sources == dict(zip(nodes, [None, *nodes], strict=False))
    for _ in range(100):
        node, outcome = chance.choice(nodes), chance.choice(["", "missing", "lost", "wrong", "alone", "done"])
        sources[node] = tracker.refer(node, "f", outcome, chance.sample(nodes, 6), chance.sample(nodes, 2))
        for _ in nodes:
            node = sources.get(node)
        assert node is None


def test_a_file_that_is_begun_again_is_offered_as_empty_at_once(tmp_path):
    offers = []
    part = Part(tmp_path / "w", 3, "0" * 64, lambda part: offers.append(part.prefix))
    part.write(0, b"bad")
    assert not part.finish() and offers[-1] == 3
    part.restart(), part.close()
    assert offers[-1] == 0
