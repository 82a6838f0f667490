"""The cluster state, as controllers and commands read it from the nodes and write it to them."""

from dataclasses import replace
from math import inf

import pytest

from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.state import ReplicatedState, is_sound
from llmgw.model.desired import Commit
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import Fetched
from llmgw.model.training import JobState, Run
from llmgw.protocol.agent import Agent
from llmgw.protocol.cluster_state import Copy
from llmgw.protocol.errors import Refusal
from tests.simulation.agents import Link
from tests.support.memory_fleet import MemoryFleet

DAY = 86400
# By the SHA-256 of their names, the nodes come in the order d, c, b, e, a. The first three store the state.
STORES = "bcd"


@pytest.fixture
def world(site, monkeypatch):
    return MemoryFleet(site, "abcde", monkeypatch)


def state_of(world, cut_off=""):
    state = ReplicatedState(world.connect(cut_off))
    state.read()
    return state


def reread(state):
    state._fleet.refresh()
    state.read()
    return state


def copies(world):
    return "".join(name for name, node in world.nodes.items() if node.entries)


def counting(monkeypatch, op):
    """The names of the nodes that get this request from now on."""
    asked, real = [], getattr(Link, op)
    monkeypatch.setattr(Link, op, lambda link, **args: (asked.append(link.node.name), real(link, **args))[1])
    return asked


def refuse(monkeypatch, op, nodes):
    real = getattr(Link, op)

    def answer(link, **args):
        if link.node.name in nodes:
            raise Refusal("the disk has failed")
        return real(link, **args)

    monkeypatch.setattr(Link, op, answer)


def test_the_same_three_nodes_store_it_for_everyone(world):
    state = state_of(world)
    state.put("k", 1)
    assert state.write() == 3 and copies(world) == STORES and state_of(world).get("k") == 1


def test_another_node_stands_in_and_drops_its_copy_once_the_usual_three_have_it(world):
    state = state_of(world, cut_off="c")
    state.put("k", 1)
    assert state.write() == 3 and copies(world) == "bde"
    assert state_of(world, cut_off="d").write() == 3 and copies(world) == "bcde"
    assert state_of(world).write() == 3 and copies(world) == STORES


def test_a_stand_in_keeps_its_copy_while_one_of_the_usual_three_cannot_store_it(world, monkeypatch):
    state_of(world, cut_off="c").request("pause")
    refuse(monkeypatch, "op_merge_state", "c")
    assert state_of(world).write() == 3 and copies(world) == "bde"


def test_a_stand_in_keeps_a_copy_that_has_changed_since_it_was_read(world):
    state_of(world, cut_off="c").request("pause")
    state = state_of(world)
    state_of(world, cut_off="abcd").request("drain/a")
    state.write()
    assert "a" in state_of(world).view().drains


def test_nothing_is_sent_or_read_again_while_nothing_changes(world, monkeypatch):
    state = state_of(world)
    for key in "pause", "drain/a":
        state.request(key)
    other = state_of(world)
    read, written = counting(monkeypatch, "op_read_state"), counting(monkeypatch, "op_merge_state")
    assert reread(state).write() == reread(other).write() == 3 and not read and not written


def test_what_another_wrote_between_a_read_and_a_write_is_not_missed(world):
    state = state_of(world)
    state_of(world).request("pause")
    state.request("drain/a")
    assert reread(state).view().pause


def test_a_node_that_lost_its_copy_gets_all_of_it_again(world):
    state = state_of(world)
    state.request("pause")
    world.nodes["b"].copy, world.nodes["b"].stamp = Copy(), None
    assert reread(state).write() == 3 and copies(world) == STORES


@pytest.mark.parametrize("had_a_copy", [False, True])
def test_a_write_that_finds_anothers_entry_counts_as_a_change_and_the_entry_is_read(world, had_a_copy):
    state = state_of(world)
    if had_a_copy:
        state.put_lasting("k", 0)
    changes = state._fleet.changes
    state_of(world).request("pause")  # no node has reported it yet
    state.put_lasting("k", 1)
    assert state._fleet.changes > changes
    state.read()
    assert state.view().pause


def test_a_write_does_not_count_as_a_change_by_itself(world):
    state = state_of(world)
    changes = state._fleet.changes
    state.put_lasting("k", 1)
    assert reread(state)._fleet.changes == changes


def test_a_write_does_not_hide_a_later_entry_that_was_reported_first(world, monkeypatch):
    state, other, merge = state_of(world), state_of(world), Link.op_merge_state

    def overtaken(link, **args):
        stamps = merge(link, **args)
        if link.node.name == "b":  # the last of the three
            monkeypatch.setattr(Link, "op_merge_state", merge)
            other.request("pause")
            state._fleet.refresh()
        return stamps

    monkeypatch.setattr(Link, "op_merge_state", overtaken)
    state.put_lasting("k", 1)
    state.read()
    assert state.view().pause


def test_a_request_that_no_node_stored_is_an_error(world, monkeypatch):
    refuse(monkeypatch, "op_merge_state", "abcde")
    state = state_of(world)
    for write in lambda: state.request("pause"), lambda: state.withdraw("pause"), lambda: state.note_run("r", Run("j")):
        with pytest.raises(LlmgwError, match="no node could store it"):
            write()


def test_the_view_is_partial_only_when_none_of_the_usual_three_answers(world):
    assert state_of(world, cut_off=STORES).view().partial
    assert not any(state_of(world, cut_off=set("abcde") - {name}).view().partial for name in STORES)


def test_a_later_write_wins_even_from_a_clock_that_is_behind(world):
    state_of(world).request("pause")
    world.wall_ahead = -3600
    state_of(world).withdraw("pause")
    assert state_of(world).view().pause is None
    state_of(world).request("pause")
    assert state_of(world).view().pause


def test_of_two_writes_that_did_not_see_each_other_the_later_wins(world):
    early, late = state_of(world), state_of(world)
    early.put_lasting("k", "z")
    world.now += 0.002
    late.put_lasting("k", "a")
    assert state_of(world).get("k") == "a" and late.rank_of("k") == world.now and late.rank_of("other") == 0


def test_entries_expire_after_thirty_days_except_those_that_must_last(world):
    state = state_of(world)
    for key in "pause", "drain/a", "revoked/k", "retry/m", "approved/c1":
        state.request(key)
    state.put("brief", 1)
    state.note("applied", world.desired)
    state.note_target(at_commit(world, "c1"))
    state.note_fetched(Fetched("c1"))
    state.note_run("r", Run("j"))
    state.withdraw("drain/b")
    lasting = {"pause", "drain/a", "drain/b", "revoked/k", "applied", "fetched", "run/r", "attempted", "target/c1"}
    lasting.add("settings")
    world.now += 30 * DAY
    assert set(state_of(world).entries) == lasting | {"retry/m", "approved/c1", "brief"}
    world.now += 1
    assert set(state_of(world).entries) == lasting


def at_commit(world, sha, subject=""):
    return replace(world.desired, commit=Commit(sha, subject))


def test_a_revision_ranks_by_when_it_was_fetched_and_not_by_when_it_was_noted(world):
    fresh, stale = state_of(world), state_of(world)
    fresh.note("attempted", at_commit(world, "new"))
    fetched_at, world.now = world.now - 1, world.now + 60
    stale.note("attempted", at_commit(world, "old"), newest_at=fetched_at)
    assert fresh.write() and stale.write() and state_of(world).view().attempted.revision == "new"


@pytest.mark.parametrize("behind", [-3600, 3600])
@pytest.mark.parametrize("shared_history", [True, False])
def test_after_a_partition_the_target_is_the_one_fetched_later_whatever_the_clocks(world, behind, shared_history):
    if shared_history:
        (before := state_of(world)).note_target(at_commit(world, "c1"))
        before.write()
    left, right = state_of(world, cut_off="cd"), state_of(world, cut_off="abe")
    for side, sha, world.wall_ahead in (left, "c2", 0), (right, "c3", -behind):
        world.now += 10
        side.note_target(at_commit(world, sha))
        assert side.write()
    world.wall_ahead = 0
    healed = state_of(world)
    assert healed.view().attempted.revision == "c3"

    healed.note_target(at_commit(world, "c3"), newest_at=0)
    assert healed.get("attempted")["revision"] == "c3" and [name for name, _ in healed.under("target")] == ["c3"]


def test_a_target_that_an_earlier_release_noted_stands(world):
    state = state_of(world)
    state.note_target(at_commit(world, "c1"))
    state.note("attempted", at_commit(world, "c2"), newest_at=0)
    assert state.view().attempted.revision == "c2"


def test_a_revision_replaces_the_one_that_was_read_and_is_noted_only_once(world):
    state, began = state_of(world), world.now
    for sha in "c3", "c2", "c1":
        state.note("applied", at_commit(world, sha, "x" * 201), newest_at=0)
    world.now += 60
    state.note("applied", at_commit(world, "".join("c1")))
    applied = state.view().applied
    assert (applied.revision, applied.at, applied.subject) == ("c1", began, "x" * 200)


def test_long_texts_are_cut_and_an_unchanged_fetch_is_not_written_again(world):
    state = state_of(world)
    state.request("pause", "x" * 501)
    for error in "b", "c", "a" * 2001:
        state.note_fetched(Fetched("c1", error))
    state.note_fetched(Fetched("c1", "a" * 2001))
    rank, world.now = state.rank_of("fetched"), world.now + 60
    state.note_fetched(Fetched("c1", "a" * 2002))
    view = state.view()
    assert (view.pause.reason, view.fetched.error, state.rank_of("fetched")) == ("x" * 500, "a" * 2000, rank)


QUEUED, RUNNING, DONE = Run("j"), Run("j", JobState.RUNNING), Run("j", JobState.DONE)


@pytest.mark.parametrize(
    ("first", "second", "stands"),
    [
        (QUEUED, RUNNING, True),
        (RUNNING, QUEUED, False),
        (RUNNING, replace(RUNNING, nodes=("b",)), False),
        (RUNNING, replace(QUEUED, turn=2), True),
        (replace(RUNNING, turn=9), DONE, True),
        (DONE, replace(RUNNING, turn=9), False),
        (DONE, Run("j", JobState.CANCELLED), False),
        (DONE, replace(QUEUED, attempt=2), True),
        (replace(QUEUED, attempt=2), DONE, False),
    ],
)
def test_a_run_goes_by_the_later_attempt_then_the_first_ending_then_the_later_turn(world, first, second, stands):
    assert state_of(world).note_run("r", first)
    world.now += 1
    assert state_of(world).note_run("r", second) == stands
    assert state_of(world).view().runs == {"r": second if stands else first}


def test_the_view_groups_entries_by_prefix_and_keeps_slashes_in_names(world):
    state = state_of(world)
    for key in "retry/org/m", "drain/a", "drain/b", "drains/c", "approved/c1":
        state.request(key, reason=key)
    state.withdraw("drain/b")
    for key, value in ("served/j", "r1"), ("collected/r2", 1), ("collected/r1", 1):
        state.put(key, value)
    for key in "m/one", "m/two", "n/one":
        state.put(f"demand/{key}", {"at": "2026-06-01T12:00:00Z"})
    view = state.view()
    assert ([*view.retries], [*view.drains], [*view.approved]) == (["org/m"], ["a"], ["c1"])
    assert (view.served, view.collected) == ({"j": "r1"}, ("r1", "r2"))
    assert {model: len(demands) for model, demands in view.demand.items()} == {"m": 2, "n": 1}


def test_ranks_have_the_form_that_every_release_gives_them(world):
    state, now = state_of(world), world.now
    state.note_run("a", Run("j", JobState.STARTING, attempt=3, turn=4))
    state.note_run("b", Run("j", JobState.FAILED, attempt=3))
    state.note_run("c", Run("j", JobState.DONE))
    for sha in "c1", "c2":
        state.put("k", sha)
        state.note("applied", at_commit(world, sha))
    ranks = [state.entries[key]["rank"] for key in ("run/a", "run/b", "k", "applied")]
    assert ranks == [[3, 0, 4, True, -now], [3, 1, -now], [now + 0.001], [now + 0.001]] and state.rank_of("run/a") == 3


@pytest.mark.parametrize("ahead", [-3600, 3600, 40 * DAY])
def test_times_that_another_clock_wrote_are_read_by_this_one(world, ahead):
    began, world.wall_ahead = world.now, ahead
    state_of(world).request("retry/m")
    world.now, world.wall_ahead = world.now + 10, 0
    state = state_of(world)
    assert state.view().retries["m"].at == began and state.age("retry/m") == 10 and state.age("other") == inf
    world.wall_ahead = -ahead
    assert reread(state).view().retries["m"].at == began - ahead


def test_a_clock_that_is_behind_cannot_replace_the_first_ending_of_a_run(world):
    state_of(world).note_run("r", DONE)
    world.wall_ahead = -3600
    assert not state_of(world).note_run("r", Run("j", JobState.CANCELLED))


@pytest.mark.parametrize(
    "value",
    [{"revisiom": "c1", "at": "2026-06-01T12:00:00Z"}, {"revision": 5, "at": "2026-06-01T12:00:00Z"}, [], "", 7],
)
def test_an_entry_whose_value_is_damaged_gives_way_to_a_sound_copy(world, value):
    state = state_of(world)
    state.note("attempted", at_commit(world, "c1"))
    state.write()
    world.nodes["b"].merge({"attempted": {"rank": [world.now + 1], "value": value}}, {})
    assert state_of(world).view().attempted.revision == "c1"


def test_a_node_whose_copy_cannot_be_read_costs_only_that_copy(world, monkeypatch):
    state_of(world).request("pause")
    refuse(monkeypatch, "op_read_state", "bd")
    assert state_of(world).view().pause


@pytest.mark.parametrize(
    ("key", "sound", "damaged"), [("silence/a", [1, 1.5, None], ["1", []]), ("served/j", ["r", None], [1, {}])]
)
def test_a_plain_value_is_sound_if_it_has_its_keys_type(key, sound, damaged):
    assert [value for value in sound + damaged if is_sound(key, {"rank": [1], "value": value})] == sound
    assert not any(is_sound(key, {"rank": [], "value": value}) for value in sound)


def test_a_key_of_a_later_release_is_passed_on_whatever_its_value(world):
    world.nodes["b"].merge({"unheard-of/x": {"rank": [1], "value": [{}]}}, {})
    state_of(world).write()
    assert world.nodes["c"].entries["unheard-of/x"]["value"] == [{}]


def test_a_value_that_was_read_is_replaced_by_a_newer_one(world):
    state = state_of(world)
    for reason in "first", "second":
        state.request("pause", reason)
        assert state.view().pause.reason == reason


def test_an_entry_carries_the_time_by_which_earlier_releases_drop_it(world):
    state_of(world).request("retry/m")
    assert world.nodes["b"].entries["retry/m"]["expires"] == world.now + 30 * DAY


@pytest.mark.parametrize(("slowness", "waited", "stored_on"), [(2, 2, STORES), (10, 3, "bcde")])
def test_the_next_node_stands_in_for_one_that_takes_over_three_seconds(world, slowness, waited, stored_on):
    state, began = state_of(world), world.now
    world.delay(Agent.merge_state, "c", slowness)
    state.put("k", 1)
    assert state.write() == 3 and (world.now - began, copies(world)) == (waited, stored_on)


def test_a_slow_node_is_left_alone_until_it_has_answered(world):
    state, began = state_of(world), world.now
    world.delay(Agent.merge_state, "c", 10)
    state.request("pause")
    state.request("drain/a")
    assert world.now - began == 3 and "drain/a" not in world.nodes["c"].entries
    world.now += 7
    state.write()
    assert "drain/a" in world.nodes["c"].entries


@pytest.mark.parametrize(
    ("cut_off", "slow", "stored", "waited"),
    [("ae", "bcd", 3, 10), ("ade", "bc", 2, 10), ("", "bcd", 2, 3), ("ae", "bc", 1, 3), ("", "abce", 1, 6)],
)
def test_a_write_waits_for_slow_nodes_only_if_no_other_has_stored_it(world, cut_off, slow, stored, waited):
    state, began = state_of(world, cut_off), world.now
    world.delay(Agent.merge_state, slow, 10)
    state.put("k", 1)
    assert (state.write(), world.now - began) == (stored, waited)


def test_a_stand_in_keeps_its_copy_until_the_usual_three_have_confirmed_theirs(world, monkeypatch):
    state_of(world, cut_off="cd").request("pause")
    refuse(monkeypatch, "op_merge_state", "d")
    assert state_of(world).write() == 3 and copies(world) == "abce"


def test_a_stand_in_keeps_its_copy_when_a_write_reaches_only_some_of_the_usual_three(world, monkeypatch):
    state_of(world, cut_off="c").request("pause")
    refuse(monkeypatch, "op_merge_state", "ace")
    state_of(world).request("drain/a")
    assert copies(world) == "bde"


def test_times_are_left_as_written_where_clocks_nearly_agree(world):
    world.wall_ahead = 0.5
    state_of(world).request("pause")
    world.wall_ahead = 0
    assert state_of(world).view().pause.at == world.now + 0.5


def test_a_node_is_never_silent_from_before_this_controller_heard_it(world):
    """Another controller missed it earlier, and that note arrives late."""
    observer, missed_at = Observer(fleet := world.connect()), world.now
    observer.snapshot()
    world.now += 30
    observer.snapshot()
    fleet.cut_off.add("c"), fleet.sessions["c"].link.close()
    state = observer.cluster_state
    state.put_first("silence/c", missed_at, [state.rank_of("node/c")])
    assert observer.snapshot().node_named["c"].silent_since == missed_at + 30
