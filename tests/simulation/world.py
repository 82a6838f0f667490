"""One seeded history: the real loop and planner, two controllers, simulated agents, and the rules as checks."""

import random
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from llmgw.control.fleet.connections import Fleet
from llmgw.control.loop.controller import Controller as RealController
from llmgw.control.loop.controller import Role
from llmgw.control.loop.poller import Tip
from llmgw.model.desired import Commit
from tests.simulation.agents import Dialer, Node
from tests.support.generate import random_edit, random_job_edit, random_site, random_slurm
from tests.support.offline import NOON

EVENTS = 20
STALE_FOR = 45  # the longest that a controller can be wrong about a node: a ping's period, its time-out, and an order's


def number(revision):
    return int(revision[1:])


class ConfigPoller:
    """Commit `cN` is the Nth of one line of history. A commit that is not valid is None."""

    def __init__(self, controller):
        self._controller, self.tip, self.woken = controller, Tip(), True

    def wake(self):
        self.woken = True

    def fetch(self):
        world, store = self._controller.world, self._controller.store
        self.woken = False
        if self._controller.git_down:
            self.tip = replace(self.tip, fetch_error="down", failed_at=time.monotonic())
        else:
            store["has"], desired = len(world.commits) - 1, world.commits[-1]
            self.tip = Tip(f"c{store['has']}", desired, None if desired else "not valid", time.monotonic())

    def descends(self, newer, older):
        return number(older) <= number(newer) <= self._controller.store["has"]

    def load(self, revision):
        return (
            self._controller.world.commits[number(revision)]
            if number(revision) <= self._controller.store["has"]
            else None
        )

    def remember(self, desired):
        self._controller.store["good"] = desired

    def last_good(self):
        return self._controller.store["good"]


class Controller:
    def __init__(self, world, name):
        self.world, self.name, self.frozen, self.git_down = world, name, False, False
        self.loop, self.store = None, {"has": -1, "good": None}
        self.restart()

    def restart(self):
        for session in self.loop.fleet.sessions.values() if self.loop else ():
            if session.link:
                session.link.close()
        self.poller = ConfigPoller(self)
        first = self.store["good"] or self.world.commits[0]
        self.loop = RealController(self.poller, Fleet(first, watch=True, dialer=Dialer(self)), first, self)
        self.loop.lease.holder = {"id": f"{self.world.rng.random()}", "name": self.name}
        self.is_, self.desired, self.plan, self.steps, self.frozen = None, None, None, {}, False
        self.ended_runs = set()
        self.heard = dict.fromkeys(self.world.nodes, time.time())

    def tick(self):
        if self.poller.woken or self.world.chance(0.15):
            self.poller.fetch()
        self.loop.fleet.heartbeat()
        self.loop.turn()
        self.heard.update((session.name, time.time()) for session in self.loop.fleet.reachable())

    def role(self, role, why):
        self.is_ = role

    def chose(self, tip, target):
        self.desired = target.desired

    def planned(self, desired, snapshot, plan):
        self.plan = desired, plan
        assert not plan.settled or snapshot.cluster_state.applied.revision == desired.commit.sha, "applied is told late"
        for id, run in snapshot.cluster_state.runs.items():
            assert run.state.ended or id not in self.ended_runs, f"{id} had ended, and is {run.state}"
            self.ended_runs |= {id} if run.state.ended else set()

    def looked(self, desired, snapshot):
        pass

    def began(self, step):
        self.steps[step.action, getattr(step, "replica", None)] = step, self.desired
        self.world.check_decision(self, step)
        assert step.action != "train" or step.run not in self.ended_runs, f"{step.run} runs again"

    def ended(self, outcome):
        self.world.tally[outcome.step.action, outcome.result] += 1


class World:
    def __init__(self, seed):
        self.rng, self.now, self.stamps, self.tally = random.Random(seed), NOON, count(1), Counter()
        desired, snapshot = random_site(self.rng)
        self.commits, self.apart, self.loss, self.fallen, self.epochs = [], set(), 0.0, {}, {}
        self.has_slurm, self.pending, self.slurm_down = seed % 3 == 1, 0, False
        self.nodes = {seen.name: Node(self, seen) for seen in snapshot.nodes}
        desired = replace(desired, slurm=random_slurm(self.rng, desired) if self.has_slurm else None)
        self.has_jobs = seed % 4 == 1
        self.commit(replace(desired, policy=replace(desired.policy, lost_after=40, drain_grace=40, max_backoff=20)))

    def chance(self, odds):
        return self.rng.random() < odds

    def soon(self):
        return self.now + self.rng.choice([0, 0, 3, 10, 25])

    def connected(self, controller, node):
        return node.up and (controller.name in self.apart) == (node.name in self.apart)

    def commit(self, desired):
        self.commits.append(desired and replace(desired, commit=Commit(f"c{len(self.commits)}")))

    @property
    def newest(self):
        return next(desired for desired in reversed(self.commits) if desired)

    def run(self):
        """Raises AssertionError at the first rule that is broken. Returns how many steps ended how."""
        with ExitStack() as patches:
            for target in "time.time", "time.monotonic", "llmgw.agent.lease.since_boot":
                patches.enter_context(patch(target, lambda: self.now))
            patches.enter_context(
                patch("llmgw.control.loop.work.Entry", lambda *_: SimpleNamespace(close=lambda *_: None))
            )
            store = SimpleNamespace(begin=lambda item, manifest: None)
            patches.enter_context(patch("llmgw.control.steps.jobs.artifacts", lambda _: store))
            self.controllers = [Controller(self, name) for name in ("first", "second")]
            for _ in range(EVENTS):
                self._pass_time(self.rng.choice([1, 1, 2, 4, 10]))
                self._disturb()
                if self.has_slurm:
                    self._disturb_slurm()
                if self.has_jobs and self.chance(0.4):
                    self.commit(random_job_edit(self.rng, self.newest))
            self._settle()
        return self.tally

    def _pass_time(self, ticks):
        for _ in range(ticks):
            self.now += self.rng.choice([0.5, 2, 5, 7])
            for node in self.nodes.values():
                node.tick()
                for link in list(node.links):
                    link.tick()
                assert not node.overbooked(), f"{node.name} is overbooked"
                assert not (node.slurm and node.slurm.running and node.live()), f"{node.name} holds work of both sides"
            for controller in self.controllers:
                if not controller.frozen:
                    controller.tick()

    def _disturb(self):
        rng = self.rng
        node, controller = rng.choice(list(self.nodes.values())), rng.choice(self.controllers)
        match rng.randrange(15):
            case 0 | 1 | 2 | 3:
                self.commit(random_edit(rng, self.newest))
            case 4:
                self.commit(rng.choice([None, self._with_args("--broken", only=f"m{rng.randrange(4)}")]))
            case 5:
                for replica in rng.sample(node.live(), min(1, len(node.live()))):
                    if replica["state"] != "draining":
                        node.become(replica, "failed", "it was killed", "engine")
            case 6:
                node.reboot(up=self.chance(0.6))
            case 7 | 8:
                self.apart = (
                    set() if self.apart else {name for name in (*self.nodes, "first", "second") if self.chance(0.4)}
                )
            case 9:
                controller.store = rng.choice([controller.store, {"has": -1, "good": None}])
                controller.restart()
            case 10:
                controller.frozen = not controller.frozen
            case 11:
                controller.git_down = not controller.git_down
            case 12:
                self.loss = rng.choice([0, 0.05])
            case 13:
                self._request(f"drain/{node.name}", rng.choice([None, {"at": "2026-06-01T12:00:00Z"}]))
            case 14:
                self._approve()

    def _disturb_slurm(self):
        """Outages are short and faulty fans are rare, since either keeps nodes from being lent."""
        slurmd, slurm = self.rng.choice(list(self.nodes.values())).slurm, self.newest.slurm
        self.slurm_down = self.slurm_down and self.chance(0.5)
        match self.rng.randrange(12):
            case 0 | 1:
                self.commit(replace(self.newest, slurm=random_slurm(self.rng, self.newest)))
            case 2 | 3 | 4:
                self.pending += self.rng.randint(1, 3)
            case 5:
                self.slurm_down = True
            case 6:
                slurmd.reason = "bad fan"
            case 7 | 8 | 9 if slurmd.name in slurm.nodes:  # lends the node, or takes it back
                self.commit(
                    replace(self.newest, slurm=replace(slurm, lent=tuple(sorted({slurmd.name} ^ {*slurm.lent}))))
                )

    def _with_args(self, word, only=None):
        models = [
            replace(model, profiles=tuple(replace(p, args=(word,)) for p in model.profiles))
            if only in (None, model.name)
            else model
            for model in self.newest.models
        ]
        return replace(self.newest, models=tuple(models))

    def _request(self, key, value):
        for node in self.nodes.values():
            node.merge({key: {"rank": [self.now], "value": value}}, {})

    def _approve(self):
        self._request(f"approved/c{len(self.commits) - 1}", {"at": "2026-06-01T12:00:00Z"})

    def _settle(self):
        self.apart, self.loss, self.slurm_down, self.pending = set(), 0, False, 0
        for node in self.nodes.values():
            node.up = True
        for controller in self.controllers:
            controller.frozen = controller.git_down = False
        self.commit(self._with_args("--sound"))
        self._approve()
        for _ in range(400):
            self._pass_time(2)
            active = [controller for controller in self.controllers if controller.is_ is Role.ACTIVE]
            if len(active) == 1 and active[0].plan and self._converged(active[0], *active[0].plan):
                return
        raise AssertionError(f"no convergence: {[(c.is_, c.plan and c.plan[1]) for c in self.controllers]}")

    def _converged(self, controller, desired, plan):
        if (
            desired is not self.newest
            or not plan.settled
            or any(w.kind == "node" and w.code != "slurm_drained" for w in plan.waiting)
        ):
            return False
        for name in desired.slurm.lent if desired.slurm else ():
            if plan.slurm.nodes[name].reason != "it is drained" and self.nodes[name].slurm.reason not in (
                None,
                "bad fan",
            ):
                return False
        if controller.loop.work.executor.tasks:
            return False
        truth = [replica for node in self.nodes.values() for replica in node.live()]
        if any("job" in replica for replica in truth) or not self._jobs_are_through(controller, desired, plan):
            return False
        short = {wait.name for wait in plan.waiting}
        for model in desired.models:
            own = [replica for replica in truth if replica["model"] == model.name]
            has = len({replica["id"] for replica in own})
            if model.name not in short and (
                has != model.min_replicas or any("--sound" not in r["launch"]["command"]["argv"] for r in own)
            ):
                return False
            if has > model.min_replicas:
                return False
        return all(replica["state"] == "ready" and replica["model"] in desired.model_named for replica in truth)

    def _jobs_are_through(self, controller, desired, plan):
        runs, waits = controller.loop.observer.cluster_state.view().runs, {(w.name, w.code) for w in plan.waiting}
        for job in desired.jobs:
            if job.run not in runs or runs[job.run].state != "done":
                if not any((job.name, code) in waits for code in ("no_fit", "suspended", "failed", "cancelled")):
                    return False
                continue
            replicas = [r for node in self.nodes.values() for r in node.live() if r["model"] == job.model]
            if sum(job.run in node.artifacts for node in self.nodes.values()) < min(2, len(self.nodes)):
                return False
            rolls = any(name == job.model for name, _ in waits)
            if job.serve and not rolls and any(replica["adapters"].get(job.name) != job.run for replica in replicas):
                return False
        return True

    # The rules.

    def fell(self, replica, stopper):
        self.fallen[replica["model"], replica["id"]] = self.now, None if replica.get("excused") else stopper

    def check_decision(self, controller, step):
        if step.reason.endswith(" is lost"):
            silent = max(self.now - heard for heard in controller.heard.values())
            assert silent >= controller.desired.policy.lost_after, f"rule 7: {step} after {silent}s of silence"
        # What it has read of the record is what the nodes had when they last told it of a change.
        for session in controller.loop.fleet.reachable():
            node = self.nodes[session.name]
            recorded = node.entries.get("attempted") if session.report["state_stamp"] == node.stamp else None
            if recorded and controller.git_down:
                assert number(controller.desired.commit.sha) >= number(recorded["value"]["revision"]), (
                    f"rule 6: went back for {step}"
                )

    def changed(self, link, op, args):
        node, lease = link.node, link.controller.loop.lease
        epoch = node.lease["epoch"]
        assert epoch >= self.epochs.get(node.name, 0), "rule 6: an older epoch wrote"
        assert node.lease["agent"] is link and node.lease["expires"] > self.now, (
            f"rule 6: {lease.holder} wrote without the lease"
        )
        self.epochs[node.name] = epoch
        replica = node.replicas.get(args.get("id"))
        if op == "stop" and replica and replica["state"] == "ready" and args["grace"] and not link.closed:
            self._check_stop(link, replica, *link.controller.steps["stop", replica["id"]])

    def _check_stop(self, link, replica, step, desired):
        model = desired.model_named.get(replica["model"])
        # These are the stops that may break the floor, and the plan says so. They do not count against other stops.
        allowed = step.standby or any(
            word in step.reason for word in ("preempted", "drain_grace", "of its", "has begun")
        )
        replica["excused"] = allowed
        if not model or allowed:
            return
        others = {
            r["id"] for n in self.nodes.values() for r in n.live() if r["model"] == model.name and r["state"] == "ready"
        }
        own = [session.link for session in link.controller.loop.fleet.reachable()]
        # Its controller may not have heard yet of a crash, or of a stop by another.
        for (name, id), (at, stopper) in self.fallen.items():
            others |= {id} if name == model.name and at > self.now - STALE_FOR and stopper not in own else set()
        if "not ready yet" in step.reason or (replica["ready_at"] > self.now - STALE_FOR and "wanted" in step.reason):
            return  # it came up only as it was being stopped
        assert len(others - {replica["id"]}) >= model.min_replicas, f"rule 8: {step} leaves {others}"
