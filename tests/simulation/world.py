"""One seeded history: two controllers, a gateway and the nodes, and all that goes wrong with them."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from llmgw.control.fleet.state import is_sound
from llmgw.control.loop import controller as loop
from llmgw.control.loop.controller import Role
from llmgw.model.desired import Commit
from tests.simulation.actors import Controller, Gateway
from tests.simulation.nodes import Node
from tests.simulation.rules import SLOW_PLAN, SOAK, Rules
from tests.support.generate import random_edit, random_job_edit, random_site, random_slurm
from tests.support.offline import NOON

EVENTS = 20


class World(Rules):
    def __init__(self, seed):
        self.rng, self.now, self.stamps, self.tally = random.Random(seed), NOON, count(1), Counter()
        desired, snapshot = random_site(self.rng)
        self.commits, self.apart, self.loss, self.fallen, self.epochs = [], set(), 0.0, {}, {}
        self.has_slurm, self.pending, self.slurm_down = seed % 3 == 1, 0, False
        self.lends_gpus = seed % 6 == 1
        self.nodes = {seen.name: Node(self, seen, self.rng.choice([0, 0, 0, -300, 3600])) for seen in snapshot.nodes}
        desired = replace(desired, slurm=self._random_slurm(desired) if self.has_slurm else None)
        self.has_jobs, self.has_gateway, self.has_slow_plans = seed % 4 == 1, seed % 4 == 2, seed % 7 == 3
        self.cuts, self.load, self.last_ready, self.acting = set(), Counter(), {}, None
        self._checked = {}  # by its id, an entry of the cluster state and whether it is sound
        self.has_soaks, self.passed, self.restarts = seed % 3 == 2, set(), count(1)
        if self.has_soaks:
            desired = replace(desired, models=tuple(replace(model, soak=SOAK) for model in desired.models))
        self.in_slow_plan, self.has_git_trouble = False, seed % 5 == 4
        self.commit(replace(desired, policy=replace(desired.policy, lost_after=40, drain_grace=40, max_backoff=20)))

    def chance(self, odds):
        return self.rng.random() < odds

    def soon(self):
        return self.now + self.rng.choice([0, 0, 3, 10, 25])

    def connected(self, controller, node):
        on_one_side = (controller.name in self.apart) == (node.name in self.apart)
        return node.up and on_one_side and (controller.name, node.name) not in self.cuts

    def is_sound(self, key, entry):
        """Every node and reader has the very same entry, so the real check is made once for all of them."""
        if id(entry) not in self._checked:
            self._checked[id(entry)] = entry, is_sound(key, entry)
        return self._checked[id(entry)][1]

    def commit(self, desired):
        if desired:  # a model may have been added under another's former name
            names = desired.model_named.keys()
            models = (
                replace(model, aliases=tuple(model.aliases - names)) if model.aliases else model
                for model in desired.models
            )
            desired = replace(desired, models=tuple(models), commit=Commit(f"c{len(self.commits)}"))
        self.commits.append(desired)

    @property
    def newest(self):
        return next(desired for desired in reversed(self.commits) if desired)

    def run(self):
        """Raises AssertionError at the first rule that is broken. Returns how many steps ended how."""
        with ExitStack() as patches:
            for target in "time.monotonic", "llmgw.agent.lease.since_boot":
                patches.enter_context(patch(target, lambda: self.now))
            patches.enter_context(patch("time.time", lambda: self.now + (self.acting.ahead if self.acting else 0)))
            patches.enter_context(patch("llmgw.control.fleet.state.is_sound", self.is_sound))
            patches.enter_context(patch.object(loop, "make_plan", partial(self._plan, loop.make_plan)))
            patches.enter_context(
                patch("llmgw.control.loop.work.Entry", lambda *_: SimpleNamespace(close=lambda *_: None))
            )
            store = SimpleNamespace(begin=lambda item, manifest: None)
            patches.enter_context(patch("llmgw.control.steps.jobs.artifacts", lambda _: store))
            self.controllers = [Controller(self, name) for name in ("first", "second")]
            self.gateways = [Gateway(self)] if self.has_gateway else []
            for _ in range(EVENTS):
                self._pass_time(self.rng.choice([1, 1, 2, 4, 10]))
                self._disturb()
                self._damage()
                if self.has_slurm:
                    self._disturb_slurm()
                if self.has_gateway:
                    self._disturb_demand()
                if self.has_soaks:
                    self._disturb_rollouts()
                if self.has_git_trouble:
                    self._disturb_git()
                if self.has_jobs and self.chance(0.4):
                    self.commit(random_job_edit(self.rng, self.newest))
            self._settle()
        return self.tally

    def _pass_time(self, ticks):
        for _ in range(ticks):
            self._tick(self.rng.choice([0.5, 2, 5, 7]))

    def _tick(self, seconds):
        """While a controller is in the middle of a plan, only its heartbeat goes on."""
        planning, self.acting = self.acting, None
        self.now += seconds
        for node in self.nodes.values():
            node.tick()
            for link in list(node.links):
                link.tick()
        self.check_nodes_and_verdicts()
        for actor in *self.controllers, *self.gateways:
            self.acting = actor
            if actor is planning:
                actor.loop.fleet.heartbeat()
            elif not actor.frozen:
                actor.tick()
        self.acting = planning

    def _plan(self, make_plan, desired, snapshot):
        if self.acting.slow and not self.in_slow_plan:
            self.in_slow_plan = True
            self.tally["plan", "slow"] += 1
            for _ in range(SLOW_PLAN // 5):
                self._tick(5)
            self.in_slow_plan = False
        return make_plan(desired, snapshot)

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
                    if replica["state"] != "draining" and not replica["orphan"]:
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

    def _damage(self):
        rng, nodes = self.rng, list(self.nodes.values())
        node, actor = rng.choice(nodes), rng.choice([*self.controllers, *self.gateways])
        match rng.randrange(20):
            case 0 | 1:
                node.lose_record()
            case 2 if len(nodes) > 1:  # one node's copy of the cluster state stays bad
                for other in nodes:
                    other.sickness = rng.choice(["unreadable", "garbled"]) if other is node else None
                    other.stamp = other.stamp and str(next(self.stamps))
            case 3 | 4:
                actor.ahead = rng.choice([0, -300, -3600, 3600])
            case 5 | 6:
                self.cuts = set() if self.cuts else {(actor.name, name) for name in self.nodes if self.chance(0.5)}
            case 7 | 8 | 9 if self.has_slow_plans:
                actor.slow = self.chance(0.6)

    def _disturb_git(self):
        """So that a controller that lacks the newest commit often comes to lead."""
        leader, other = sorted(self.controllers, key=lambda controller: controller.is_ is not Role.ACTIVE)
        if not other.git_down:
            leader.git_down, other.git_down = False, True
        elif other.store["has"] == leader.store["has"]:
            self.commit(random_edit(self.rng, self.newest))
        elif self.chance(0.5):
            leader.frozen = not leader.frozen

    def _disturb_demand(self):
        rng, models = self.rng, list(self.newest.models)
        match rng.randrange(6):
            case 0 | 1 if models:
                at, fewest = rng.randrange(len(models)), rng.choice([0, 0, 1])
                models[at] = replace(models[at], min_replicas=fewest, max_replicas=3, idle_after=30)
                self.commit(replace(self.newest, models=tuple(models)))
            case 2 | 3 | 4 if models:
                self.load[rng.choice(models).name] = rng.choice([0, 1, 12, 40])
            case 5:
                self.gateways[0].restart()

    def _disturb_rollouts(self):
        if not (models := list(self.newest.models)):
            return
        model = models.pop(self.rng.randrange(len(models)))
        match self.rng.randrange(12):
            case 0:
                self._request(f"restart/{model.name}", {"generation": next(self.restarts)})
                return
            case 1 | 2:
                self.commit(self._with_args(self.rng.choice(["--flaky", f"--good{self.now}"]), only=model.name))
                return
            case 3:
                model = replace(model, name=f"{model.name}-{len(self.commits)}", aliases=(model.name,))
            case 4:
                model = replace(model, spread=not model.spread)
            case _:
                return
        self.commit(replace(self.newest, models=tuple(sorted([*models, model], key=lambda each: each.name))))

    def _disturb_slurm(self):
        """Outages are short and faulty fans are rare, since either keeps nodes from being lent."""
        slurmd, slurm = self.rng.choice(list(self.nodes.values())).slurm, self.newest.slurm
        self.slurm_down = self.slurm_down and self.chance(0.5)
        match self.rng.randrange(12):
            case 0 | 1:
                self.commit(replace(self.newest, slurm=self._random_slurm(self.newest)))
            case 2 | 3 | 4:
                self.pending += self.rng.randint(1, 3)
            case 5:
                self.slurm_down = True
            case 6:
                slurmd.reason = "bad fan"
            case 7 | 8 | 9 if slurmd.name in slurm.nodes:  # lends the node, or takes it back
                self.commit(
                    replace(self.newest, slurm=self._with_lent(slurm, tuple(sorted({slurmd.name} ^ {*slurm.lent}))))
                )
        if self.lends_gpus:
            self._disturb_placeholders()

    def _random_slurm(self, desired):
        slurm = random_slurm(self.rng, desired)
        windows = tuple(replace(window, gpus=self._amounts(window.nodes)) for window in slurm.windows)
        return self._with_lent(replace(slurm, windows=windows, pool_gpus=self._amounts(slurm.pool)), slurm.lent)

    def _with_lent(self, slurm, lent):
        return replace(slurm, lent=lent, lent_gpus=self._amounts(lent))

    def _amounts(self, names):
        splittable = (name for name in names if self.lends_gpus and len(self.nodes[name].seen.gpus) > 1)
        return {
            name: self.rng.randint(1, len(self.nodes[name].seen.gpus) - 1) for name in splittable if self.chance(0.9)
        }

    def _disturb_placeholders(self):
        held = [(node.slurm, job) for node in self.nodes.values() for job in node.slurm.own if job.gpus]
        if held and self.chance(0.3):
            slurmd, job = self.rng.choice(held)
            slurmd.end(job, self.rng.choice(["CANCELLED", "PREEMPTED", "TIMEOUT"]))
            self.pending += 1
            if self.chance(0.1):
                slurmd.allowed = ()  # the process that holds the claims is killed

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
        """Wrong clocks, slow plans, the load and a node's bad copy of the cluster state all stay."""
        self.apart, self.cuts, self.loss, self.slurm_down, self.pending = set(), set(), 0, False, 0
        for node in self.nodes.values():
            node.up = True
        for controller in self.controllers:
            controller.frozen = controller.git_down = False
        self.commit(self._with_args("--sound"))
        self._approve()
        if len(self.nodes) > 2 and self.chance(0.1):
            self._cut_the_leader_off()
        for _ in range(400):
            self._pass_time(2)
            active = [controller for controller in self.controllers if controller.is_ is Role.ACTIVE]
            if len(active) == 1 and active[0].plan and self.converged(active[0], *active[0].plan):
                return
        raise AssertionError(f"no convergence: {[(c.is_, c.plan and c.plan[1]) for c in self.controllers]}")

    def _cut_the_leader_off(self):
        self._pass_time(20)
        leader, other = sorted(self.controllers, key=lambda controller: controller.is_ is not Role.ACTIVE)
        self.cuts, allowed = {(leader.name, name) for name in list(self.nodes)[1:]}, 150 + self.stale_for
        until = self.now + allowed
        self._await_takeover(leader, other, until)
        dropped_a_link = False
        while self.now < until:
            self._tick(5)
            dropped_a_link |= len(other.loop.fleet.reachable()) < len(self.nodes)
        # It must still lead. Only a link of its own that dropped meanwhile excuses a second takeover.
        self._await_takeover(leader, other, until + allowed if dropped_a_link else until)
        self.cuts = set()
        self.tally["leader", "cut off"] += 1

    def _await_takeover(self, cut_off, other, until):
        while (cut_off.is_, other.is_) != (Role.STANDBY, Role.ACTIVE):
            assert self.now < until, "the controller that reaches less still leads"
            self._tick(5)
