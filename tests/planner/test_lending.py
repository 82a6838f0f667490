from dataclasses import replace

import pytest

from llmgw.config.problems import ConfigError
from llmgw.model.codec import read_time
from llmgw.model.gpus import gres_type
from llmgw.model.slurm import Queue, SeenSlurm, Window
from llmgw.model.text import iso
from llmgw.planner.lending.windows import spans
from llmgw.planner.mass_stop import mass_stop
from tests.support.offline import A100, NOON, RTX3090

OURS = SeenSlurm("CPUs=8 RealMemory=1000", state="IDLE+DRAIN", reason="llmgw: serving models", jobs=0)


def with_slurm(site, *names, **settings):
    for name in names:
        site.node(name, RTX3090, seen={"slurm": OURS})
    site.slurm = site.cluster["slurm"] = {"managed": False, "nodes": list(names), **settings}
    return site


def hear(site, name, **fields):
    site.see(name, slurm=replace(site.snapshot.node_named[name].slurm, **fields))


def actions(plan):
    return [(step.action, step.node) for step in plan.steps]


@pytest.mark.parametrize(
    "state, reason, jobs, phase, steps",
    [
        ("IDLE+DRAIN", "llmgw: serving models", 0, "llmgw", ["start"]),
        ("IDLE", None, 0, "reclaiming", ["reclaim", "start"]),
        ("MIXED+DRAIN", "llmgw: serving models", 1, "reclaiming", []),
        ("IDLE+COMPLETING+DRAIN", "llmgw: serving models", 0, "reclaiming", []),
        ("unknown+drain", "llmgw: serving models", 0, "unknown", []),
        ("IDLE+DRAIN", "llmgw: serving models", None, "unknown", []),
        ("IDLE+DRAIN", "bad fan", 0, "llmgw", []),
        ("DOWN", "new disks", 0, "llmgw", []),
        ("DOWN+DRAIN", "llmgw: serving models : Not responding", 0, "llmgw", ["start"]),
        ("DOWN+DRAIN", "llmgw: serving models : Kill task failed", 0, "llmgw", []),
        ("ALLOCATED+POWERING_UP", None, 1, "unknown", []),
        ("DOWN+NOT_RESPONDING", "Not responding", 0, "reclaiming", ["reclaim", "start"]),
        (None, None, 0, "llmgw", ["start"]),
        (None, None, 1, "reclaiming", []),
    ],
)
def test_a_replica_lands_only_where_no_job_runs_or_can_start(site, state, reason, jobs, phase, steps):
    hear(with_slurm(site, "a").model("m"), "a", state=state, reason=reason, jobs=jobs)
    plan = site.plan()
    assert [step.action for step in plan.steps] == steps and plan.made.slurm.nodes["a"].phase == phase
    assert len(steps) < 2 or plan.orders(*plan.steps)


def test_nothing_moves_and_no_clock_is_reset_while_it_is_unknown_whether_jobs_run(site):
    with_slurm(site, "a").model("m").apply()
    site.slurm["lent"] = ["a"]
    ends = site.apply().wait("a", "drain_grace").until
    hear(site, "a", jobs=None)
    site.wait(3600)
    assert not site.apply().steps
    hear(site, "a", jobs=0)
    assert iso(ends)[11:19] in site.plan().one("stop").reason


def test_a_replica_found_beside_a_job_moves_off(site):
    with_slurm(site, "a", "b").model("m").apply()
    hear(site, "a", state="MIXED", reason=None, jobs=1)
    assert actions(site.plan()) == [("reclaim", "a"), ("start", "b"), ("stop", "a")]


def test_lending_every_node_by_commit_is_a_mass_stop_and_by_window_is_not(site):
    with_slurm(site, "a", "b").model("m").model("n").apply()
    site.slurm["windows"] = [{"nodes": "all", "from": "11:00", "to": "13:00", "timezone": "UTC"}]
    site.apply(), site.wait(600)
    assert len(site.plan().all("stop")) == 2 and not mass_stop(site.desired(), site.snapshot, site.plan().made)
    site.slurm["lent"] = "all"
    assert mass_stop(site.desired(), site.snapshot)


def window(days, opens, closes, closing_day=None):
    return Window(("a",), days, int(opens * 60), int(closes * 60), "Europe/Berlin", closing_day)


@pytest.mark.parametrize(
    "windows, now, opens, closes",
    [
        ([window((0,), 20, 7)], "06-02T02:00", "06-01T18:00", "06-02T05:00"),
        ([window((0,), 20, 7)], "06-02T05:00", "06-08T18:00", "06-09T05:00"),
        ([window((5,), 20, 7)], "03-28T23:00", "03-28T19:00", "03-29T05:00"),
        ([window((5,), 20, 7)], "10-24T23:00", "10-24T18:00", "10-25T06:00"),
        ([window((6,), 2.5, 6)], "03-29T00:00", "03-29T01:30", "03-29T04:00"),
        ([window((6,), 0, 2.5)], "10-25T00:00", "10-24T22:00", "10-25T00:30"),
        ([window((4,), 18, 7, 0)], "06-07T12:00", "06-05T16:00", "06-08T05:00"),
        ([window((0,), 20, 24), window((1,), 0, 7)], "06-01T19:00", "06-01T18:00", "06-02T05:00"),
        ([window(tuple(range(7)), 8, 8)], "06-01T12:00", "06-01T06:00", None),
    ],
    ids=["midnight", "its end", "spring", "autumn", "skipped", "repeated", "weekend", "touching", "always"],
)
def test_a_window_follows_the_wall_clock(windows, now, opens, closes):
    span = spans(windows, read_time(f"2026-{now}"))["a"]
    assert (iso(span.opens)[5:16], span.closes and iso(span.closes)[5:16]) == (opens, closes)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (False, False)])
def test_windows_that_overlap_are_reserved_if_either_is(first, second):
    windows = [replace(window((0,), 8, 15), reserve=first), replace(window((0,), 10, 20), reserve=second)]
    assert spans(windows, NOON)["a"].reserve == (first or second)


def test_the_plan_is_made_again_at_each_edge_of_a_window(site):
    with_slurm(
        site, "a", windows=[{"nodes": ["a"], "from": "13:00", "to": "15:00", "timezone": "UTC", "reserve": True}]
    )
    assert site.plan().made.timers == [NOON + 3600]
    site.wait(3600)
    plan = site.apply()
    assert plan.one("lend").reserve_from == plan.made.slurm.nodes["a"].back_at == NOON + 3 * 3600
    assert not site.plan().steps
    site.wait(7200)
    assert actions(site.apply()) == [("reclaim", "a")] and not site.plan().steps


def test_demand_takes_one_node_whose_replicas_fit_elsewhere_and_never_flaps(site):
    with_slurm(site, "a", "b", "c", on_demand={"nodes": "all", "min_stay": "10m"}).model("m", 2).apply()
    hear(site, "a", queue=Queue(3, 3, 1))
    assert actions(site.apply()) == [("offer", "c"), ("lend", "c")] and not site.apply().steps
    hear(site, "c", state="MIXED", jobs=1)
    assert not site.apply().steps  # neither of the others' replicas has anywhere to go
    assert not site.model("m", 3).apply().steps
    site.wait(600)
    assert actions(site.apply()) == [("reclaim", "c")] and not site.apply().steps
    hear(site, "c", state="IDLE+DRAIN", jobs=0)
    assert actions(site.apply()) == [("start", "c")]
    site.slurm["on_demand"]["nodes"] = ["c"]
    assert not site.model("m", 2).apply().all("offer") and not site.apply().steps
    site.wait(600)
    assert site.plan().all("offer")


def test_an_offer_is_withdrawn_rather_than_stop_a_replica(site):
    with_slurm(site, "a", on_demand={"nodes": "all"}).model("m").apply()
    hear(site, "a", offered_at=NOON)
    assert actions(site.apply()) == [("reclaim", "a")] and not site.plan().steps


def managed(site, **settings):
    with_slurm(site.node("head", seen={"slurm": SeenSlurm(jobs=0)}), "a", managed=True, controller="head", **settings)
    site.apply()
    return site


def test_no_key_is_made_while_a_machine_that_may_have_one_is_silent(site):
    with_slurm(site.node("head", seen={"slurm": SeenSlurm(jobs=0)}), "a", managed=True, controller="head").disconnect(
        "a"
    )
    assert not site.plan().steps and site.plan().wait("head", "slurm_key")
    site.see("a", reachable=True)
    assert [step.key_from for step in site.apply().steps] == [None, "head"]
    site.see("head", slurm=SeenSlurm(jobs=0))
    assert site.plan().one("slurm_configure").key_from == "a"


def test_a_node_keeps_its_line_while_it_is_silent_or_has_jobs(site):
    managed(site).see("a", gpus=(), reachable=False)
    assert not site.plan().steps
    site.see("a", reachable=True)
    hear(site, "a", jobs=1)
    assert not site.plan().steps
    hear(site, "a", jobs=0)
    assert "Gres=" not in site.plan().one("slurm_configure").files["slurm.conf"]


def test_a_machine_that_joins_without_the_plugin_is_not_lent_and_the_others_keep_it(site):
    managed(site, containers=True, lent="all").apply()
    site.node("b", A100, seen={"slurm": OURS}).slurm["nodes"].append("b")
    plan = site.plan()
    assert "plugstack.conf" in plan.one("slurm_configure", node="head").files
    assert plan.wait("b", "no_containers") and not plan.all("lend")


def test_a_silent_controllers_queue_is_given_up_only_by_name(site):
    managed(site).disconnect("head")
    site.slurm["controller"] = "a"
    assert not site.plan().steps and "abandon_queue_of: head" in site.plan().wait("a", "slurm_queue").reason
    site.slurm["abandon_queue_of"] = "head"
    assert site.plan().one("slurm_configure", node="a").controller


@pytest.mark.parametrize(
    "name, kind",
    [("NVIDIA GeForce RTX 3090", "rtx3090"), ("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA RTX A6000", "a6000")],
)
def test_a_gpu_has_the_type_that_slurms_users_know(name, kind):
    assert gres_type(name) == kind


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"lent": ["head"]}, "head is not in slurm.nodes"),
        ({"nodes": ["haed"]}, 'did you mean "head"'),
        ({"managed": True}, '"controller" is missing'),
        ({"containers": True}, 'does nothing with "managed: false"'),
        ({"settings": {"Prolog": "x\nNodeName=y"}}, "a value is one word"),
        ({"managed": True, "controller": "a", "settings": {"nodename": "x"}}, "would fight"),
        ({"windows": [{"nodes": "all", "from": "8:00", "to": "9:00", "timezone": "europe/berlim"}]}, "Europe/Berlin"),
        ({"windows": [{"nodes": "all", "from": "8:00", "to": "9:00", "timezone": "../../etc/passwd"}]}, "no time zone"),
    ],
)
def test_a_slip_in_the_settings_is_named(site, settings, message):
    with_slurm(site.node("head"), "a").slurm.update(settings)
    with pytest.raises(ConfigError, match=message):
        site.desired()
