"""What must hold all through a history, and at its end."""

from math import ceil

from llmgw.control.loop.controller import Role
from llmgw.planner.health import Level
from tests.simulation.actors import number

STALE_FOR = 45  # the longest that a controller can be wrong about a node: a ping's period, its time-out, and an order's
SLOW_PLAN = 40  # longer than the lease
SOAK = 30


def args_of(replica):
    """In these histories, one argument tells a model's versions apart."""
    return replica["settings"]["args"][0]


def versions(model):
    return {(model.name, profile.args[0]) for profile in model.profiles}


def answering_to(name, desired):
    return desired.model_named.get(desired.aliased.get(name, name))


class Rules:
    """A part of the World."""

    def fell(self, replica, stopper):
        self.fallen[replica["model"], replica["id"]] = self.now, None if replica.get("excused") else stopper

    def check_decision(self, controller, step):
        if step.reason.endswith(" is lost"):
            silent = max(self.now - heard for heard in controller.heard.values())
            assert silent >= controller.desired.policy.lost_after, f"rule 7: {step} after {silent}s of silence"
        if step.action == "start" and not step.restored:
            self._note_start(controller, controller.desired.model_named[step.model])
        if not controller.loop.lease.intact:
            return  # it lost the lease while it planned. The nodes must refuse the step, which `changed` checks
        # What it has read of the record is what the nodes had when they last told it of a change.
        for session in controller.loop.fleet.reachable():
            node = self.nodes[session.name]
            recorded = node.entries.get("attempted") if session.report["state_stamp"] == node.stamp else None
            if recorded and controller.git_down and not node.sickness:
                assert number(controller.desired.commit.sha) >= number(recorded["value"]["revision"]), (
                    f"rule 6: went back for {step}"
                )

    def _note_start(self, controller, model):
        """A version needs no soak if there is no other that its controller could keep serving instead."""
        views = (view for session in controller.loop.fleet.reachable() for view in session.serving())
        others = (view for view in views if view["model"] in (model.name, *model.aliases) and view["parts"] == 1)
        if not model.soak or {(view["model"], args_of(view)) for view in others} <= versions(model):
            self.passed |= versions(model)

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
        model = answering_to(replica["model"], desired)
        # These are the stops that may break the floor, and the plan says so. They do not count against other stops.
        allowed = step.standby or any(
            word in step.reason for word in ("preempted", "drain_grace", "of its", "has begun", "its records")
        )
        replica["excused"] = allowed
        # A stop that was begun under an earlier commit goes on if the present one wants it too.
        present = link.controller.desired or desired
        if not model or allowed or not (heir := answering_to(model.name, present)):
            return
        ready, others = self._counted_for(model, link)
        owner = answering_to(replica["model"], present)
        if owner and owner is not heir and len(others - {replica["id"]}) < model.min_replicas:
            # The alias has gone to another model since, and with it the replicas that this stop counted on.
            model, (ready, others) = owner, self._counted_for(owner, link)
        if "not ready yet" in step.reason or (
            replica["ready_at"] > link.node.clock() - self.stale_for and "wanted" in step.reason
        ):
            return  # it came up only as it was being stopped
        assert len(others - {replica["id"]}) >= model.min_replicas, f"rule 8: {step} leaves {others}"
        must_leave = any(word in step.reason for word in ("drained", "Slurm"))
        is_old = (replica["model"], args_of(replica)) not in versions(model)
        if model.soak and is_old and not must_leave and not versions(model) & self.passed:
            others -= {r["id"] for r in ready if (r["model"], args_of(r)) in versions(model)}
            assert len(others - {replica["id"]}) >= model.min_replicas, f"rule 12: {step} before a soak has passed"

    def _counted_for(self, model, link):
        """The model's ready replicas, and the ids of all that the link's controller may take for ready."""
        names = model.name, *model.aliases
        ready = [r for n in self.nodes.values() for r in n.live() if r["model"] in names and r["state"] == "ready"]
        others = {r["id"] for r in ready}
        own = [session.link for session in link.controller.loop.fleet.reachable()]
        # Its controller may not have heard yet of a crash, or of a stop by another.
        for (name, id), (at, stopper) in self.fallen.items():
            others |= {id} if name in names and at > self.now - self.stale_for and stopper not in own else set()
        return ready, others

    def check_nodes_and_verdicts(self):
        for node in self.nodes.values():
            live = node.live()
            assert not node.overbooked(), f"{node.name} is overbooked"
            assert not (node.slurm and node.slurm.shares_a_gpu()), f"{node.name} holds work of both sides"
            for replica in (replica for replica in live if replica["state"] == "ready"):
                self.last_ready[replica["model"]] = self.now
                if self.has_soaks and node.clock() >= replica["ready_at"] + SOAK:
                    self.tally["soak", "passed"] += (
                        bool(replica["soak"]) and (replica["model"], args_of(replica)) not in self.passed
                    )
                    self.passed.add((replica["model"], args_of(replica)))
        for controller in self.controllers:
            if controller.frozen:
                controller.awake_since = self.now
            # A standby's verdict takes a plan, so it is looked at only on one tick in four.
            if not controller.shown or (controller.is_ is not Role.ACTIVE and int(self.now) % 4):
                continue
            for model in controller.shown.desired.models:
                last_ready = (self.last_ready.get(name, 0) for name in (model.name, *model.aliases))
                down_for = self.now - max(*last_ready, controller.awake_since)
                if model.min_replicas and down_for > self.stale_for:
                    self.tally["verdict", controller.shown.level] += 1
                    assert controller.shown.level is not Level.HEALTHY, f"green while {model.name} is down"

    @property
    def stale_for(self):
        return STALE_FOR + 2 * SLOW_PLAN * self.has_slow_plans

    def wanted(self, model):
        return min(
            max(model.min_replicas, ceil(self.load[model.name] / model.requests_per_replica)), model.max_replicas
        )

    def converged(self, controller, desired, plan):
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
            held = {self.nodes[name].seen.gpus[i].index for job in self.nodes[name].slurm.own for i in job.gpus}
            if not self.nodes[name].slurm.reason and held != set(plan.slurm.nodes[name].kept_gpus):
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
                has != self.wanted(model) or any("--sound" not in r["launch"]["command"]["argv"] for r in own)
            ):
                return False
            crowded = any(sum(r["model"] == model.name for r in node.live()) > 1 for node in self.nodes.values())
            if has > self.wanted(model) or (model.spread and crowded and model.name not in short):
                return False
        names = {*desired.model_named, *(alias for alias, name in desired.aliased.items() if name in short)}
        return all(replica["state"] == "ready" and replica["model"] in names for replica in truth)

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
            rolls = any(name == desired.aliased.get(job.model, job.model) for name, _ in waits)
            if job.serve and not rolls and any(replica["adapters"].get(job.name) != job.run for replica in replicas):
                return False
        return True
