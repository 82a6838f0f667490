import hashlib
import random
import threading
import time
from contextlib import closing
from email.utils import formatdate

import pytest

from llmgw.agent.part import Part, bytes_on_disk, partial
from llmgw.agent.prepare.download import download
from llmgw.agent.web import Web
from llmgw.protocol.errors import Refusal
from tests.standins.hub import Hub

SIZE = 5_000_000
WEIGHTS = random.Random(1).randbytes(SIZE)


@pytest.fixture
def fetch(hub, tmp_path):
    commit = hub.publish("org/tiny", {"w.gguf": WEIGHTS})

    def run(size=SIZE, watcher=lambda _: None, **headers):
        with closing(Part(tmp_path / "w.gguf", size, hashlib.sha256(WEIGHTS).hexdigest(), watcher)) as part:
            download(Web({}), f"{hub.url}/org/tiny/resolve/{commit}/w.gguf", headers, part)
        assert [path.name for path in tmp_path.glob("*w.gguf*")] == ["w.gguf"]
        return (tmp_path / "w.gguf").read_bytes()

    return run


def test_one_file_comes_over_several_connections_at_once(hub, fetch):
    class Gate:
        """It lets the first request through, and the next only once eight are waiting."""

        barrier, passed = threading.Barrier(8, timeout=30), iter(range(1000))

        def wait(self):
            return 0 < next(self.passed) <= 8 and self.barrier.wait()

        def set(self):
            pass

    hub.flowing = Gate()
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS) and not Gate.barrier.broken


@pytest.mark.parametrize("ranges", ["all", "open"])
def test_a_download_that_is_cut_resumes_where_it_was(hub, fetch, ranges):
    hub.ranges, hub.cut_after = ranges, 200_000 if ranges == "all" else 3_000_000
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS)


def test_a_mirror_that_ignores_ranges_is_asked_once(hub, fetch):
    hub.ranges = "none"
    assert fetch() == WEIGHTS and len(hub.requests) == 1


def test_a_mirror_that_allows_two_connections_is_enough(hub, fetch):
    hub.connections, hub.rate = threading.Semaphore(2), 20e6
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS)


@pytest.mark.parametrize("size", [None, 0, 1_000_000, 9_000_000])
def test_the_digest_decides_whatever_size_is_listed(fetch, size):
    assert fetch(size) == WEIGHTS


def test_wrong_bytes_never_get_the_files_name(hub, fetch, tmp_path):
    hub.corrupt = True
    with pytest.raises(Refusal, match="does not have the digest"):
        fetch()
    assert not list(tmp_path.glob("*w.gguf*"))


@pytest.mark.parametrize("ranges", ["all", "none"])
@pytest.mark.parametrize("left", [b"damaged", WEIGHTS, WEIGHTS + b"more"], ids=["damaged", "complete", "too long"])
def test_whatever_an_earlier_run_left_the_result_is_right(hub, fetch, tmp_path, left, ranges):
    hub.ranges = ranges
    partial(tmp_path / "w.gguf").write_bytes(left)
    assert fetch() == WEIGHTS


def test_what_an_earlier_release_began_is_resumed(hub, fetch, tmp_path):
    partial(tmp_path / "w.gguf").write_bytes(WEIGHTS[:3_000_000])
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS) - 3_000_000


def test_pieces_beyond_a_gap_are_not_taken_for_a_prefix(hub, fetch, tmp_path):
    with closing(Part(tmp_path / "w.gguf", len(WEIGHTS), "", lambda _: None)) as part:
        part.write(4_000_000, WEIGHTS[4_000_000:])
    assert bytes_on_disk(tmp_path / "w.gguf") == 0
    assert fetch() == WEIGHTS and hub.sent == len(WEIGHTS)


def test_a_token_does_not_follow_a_redirect_and_the_hub_is_asked_once(hub, fetch):
    with Hub() as storage:
        storage.repos, hub.redirect_to = hub.repos, storage.url
        assert fetch(Authorization="Bearer t0ken") == WEIGHTS
    assert [request[2] for request in hub.requests] == ["Bearer t0ken"]
    assert {request[2] for request in storage.requests} == {None}


def test_a_429_in_the_middle_of_a_download_is_waited_out(hub, fetch):
    def become_busy(part):
        if part.received and not hub.busy:
            hub.busy, hub.busy_until = {"Retry-After": "1"}, time.monotonic() + 1

    hub.connections, hub.rate = threading.Semaphore(4), 4e6
    assert fetch(watcher=become_busy) == WEIGHTS and hub.sent == len(WEIGHTS)


@pytest.fixture
def clock(monkeypatch):
    """It moves only while something sleeps."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    return now


@pytest.mark.parametrize(
    "headers, asks",
    [
        (lambda: {"Retry-After": "10"}, 2),
        (lambda: {"Retry-After": formatdate(time.time() + 15, usegmt=True)}, 2),
        (lambda: {"RateLimit": '"api";r=0;t=10'}, 2),
        (lambda: {"Retry-After": "soon"}, 5),
    ],
    ids=["seconds", "a date", "the hub's window", "no time"],
)
def test_a_429_is_waited_out_for_as_long_as_it_says(hub, clock, headers, asks):
    hub.publish("org/tiny", {})
    hub.busy, hub.busy_until = headers(), clock[0] + 10
    assert b"sha" in Web({}).get(f"{hub.url}/api/models/org/tiny/revision/main", {})[0] and len(hub.requests) == asks


def test_a_wait_of_hours_is_a_failure_that_says_so(hub, clock):
    hub.busy, hub.busy_until = {"Retry-After": "21600"}, clock[0] + 21600
    with pytest.raises(Refusal, match="asks to wait another 21600s"):
        Web({}).get(f"{hub.url}/api/models/org/tiny/revision/main", {})


def test_a_proxy_that_is_down_is_named_without_its_login(clock):
    with pytest.raises(Refusal, match=r"cannot be fetched through the proxy 127.0.0.1:1: .*refused"):
        Web({"HTTP_PROXY": "http://me:pass@127.0.0.1:1"}).get("http://hub.example.org/", {})
