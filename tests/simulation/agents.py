"""Agents in memory. The lease, the admission rule and the merge of the cluster state are the agent's own code."""

import time
from itertools import count
from unittest.mock import patch

from llmgw.agent.lease import Lease
from llmgw.agent.slurm import holding, lending
from llmgw.agent.views import orphan_view
from llmgw.protocol.admission import admit
from llmgw.protocol.agent import arguments_check
from llmgw.protocol.cluster_state import Copy
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.report import NO_REPORT
from llmgw.transport.link import Call
from llmgw.transport.pipe import Unreachable
from tests.simulation.nodes import LIVE

CHANGES = ("start", "start_job", "stop", "forget", "drain", "release", "load")
CHANGES += ("slurm_offer", "slurm_lend", "slurm_reclaim", "slurm_requeue", "slurm_acquire", "slurm_settle")
NEW_VIEW = {
    **dict.fromkeys(
        ["model", "share_mib", "cause", "progress", "pid", "port", "key", "engine", "api", "refused", "training"]
    ),
    **dict.fromkeys(["restored", "gated", "loading", "orphan"], False),
    "state": "starting",
    "message": "",
    "tail": (),
    "ports": {"dist": 1},
    "ranks": {},
    "rank": 0,
    "role": "trainer",
    "proof": None,
}
GARBLED = ("node", "attempted", "applied", "target", "fetched", "drain", "demand", "run")


def _view(replica):
    return orphan_view(replica["id"], replica["since"]) if replica["orphan"] else {**replica, "launch": None}


class _Lease(Lease):
    def __init__(self, link):
        self._link = link

    def _load(self):
        return self._link.node.lease

    def _save(self, lease):
        self._link.node.lease = lease

    def _agent(self):
        return self._link

    def _is_own(self, lease):
        return lease.get("agent") is self._link

    def _live(self, lease):
        return lease.get("agent") in self._link.node.links and time.monotonic() < lease["expires"]


class Link:
    """A connection and the agent at its end. Changes and their replies take a random time, or are lost."""

    timeout, address = 15, None

    def __init__(self, controller, node):
        self.controller, self.node, self.world = controller, node, node.world
        self.identity, self.closed, self.lease = node.name, "", _Lease(self)
        self.on_report, self.on_close = lambda _: None, lambda: None
        self._sequence, self._pushed, self._flight, self._calls = count(1), None, [], []
        self._hash = list(self.world.nodes).index(node.name)
        node.links.append(self)

    def __hash__(self):
        """Not by address, or the order of a set of links, and with it a seed's history, would differ between runs."""
        return self._hash

    @property
    def cut(self):
        return not self.world.connected(self.controller, self.node)

    def close(self, why="closed"):
        if not self.closed:
            self.closed = why
            if not self.cut or not self.node.up:  # else the agent does not learn of it
                self.node.links.remove(self)
            for call in self._calls:
                call.put(None)
            self.on_close()

    def call(self, op, **args):
        return self.submit(op, **args).result()

    def submit(self, op, **args):
        op = op.__name__
        arguments_check(op)(args)
        call = Call(self, op)
        self._calls = [other for other in self._calls if not other.answered] + [call]
        if self.closed:
            call.put(None)
        elif op == "uninstall":  # its nodes have no disks, and no chance is drawn, so that a seed keeps its history
            call.put({"result": None})
        elif op in CHANGES:
            self._flight.append((call, lambda: self._answer(op, args), None))
        elif not self.cut:
            self._deliver(call, self._answer(op, args))
        elif op != "ping":  # whoever asks this waits for the answer, and times out
            self.close("no answer")
        return call

    def _deliver(self, call, reply):
        if self.world.chance(self.world.loss):
            self.close("the reply was lost")
        elif not self.closed:
            call.put(reply)

    def tick(self):
        """A request may still arrive after its sender has given up on it, for as long as the agent lives."""
        if self.cut:
            return
        if self._flight and self.world.chance(0.8):
            call, request, reply = self._flight.pop(0)
            if request:
                self._flight.insert(0, (call, None, request()))
            if not request or self.world.chance(0.5):
                self._deliver(call, reply or self._flight.pop(0)[2])
        if self.closed and self in self.node.links:
            self.node.links.remove(self)
        state = self._state()
        if state != self._pushed and not self.closed and not self.controller.frozen:
            self._pushed = state
            self.on_report(self.op_report())

    def _answer(self, op, args):
        try:
            if op in CHANGES:
                self.lease.check()
                self.world.changed(self, op, args)
            result = getattr(self, f"op_{op}")(**args)
            return {"result": self.op_report() if op in (*CHANGES, "take_lease") else result}
        except Refusal as refusal:
            return {"failure": refusal.failure()}

    def _state(self):
        node = self.node
        states = [(id, r["state"], r.get("adapters")) for id, r in node.replicas.items()], len(node.artifacts)
        return states, self.lease.view(), node.stamp, node.draining_since, node.slurm and node.slurm.report()

    def op_report(self, weights=None, slurm=None, env=None, timeout=None):
        node = self.node
        return {
            **NO_REPORT,
            **node.survey,
            "cpus": 8,
            "memory_mib": 1000,
            "arch": "x86_64",
            "replicas": [_view(one) for one in node.replicas.values() if "job" not in one],
            "trainers": [_view(one) for one in node.replicas.values() if "job" in one],
            "artifacts": sorted(node.artifacts),
            "draining_since": node.draining_since,
            "slurm": node.slurm and node.slurm.report(),
            "lease": self.lease.view(),
            "state_stamp": node.stamp,
            "sequence": next(self._sequence),
            "now": self.node.clock(),
        }

    def op_watch(self):
        pass

    def op_evict(self, weights):
        pass

    def op_ping(self, renew, reach):
        if renew:
            self.lease.renew(reach)

    def op_take_lease(self, **terms):
        self.lease.take(**terms)

    def op_release_lease(self):
        self.lease.release()

    def op_read_state(self):
        copy = self.node.copy
        if self.node.sickness == "unreadable":
            raise Refusal("fleet.json cannot be read")
        keys = copy.entries if self.node.sickness == "garbled" else ()
        garbled = {key: {"rank": [1e18], "value": [[]]} for key in keys if key.partition("/")[0] in GARBLED}
        return {
            "entries": copy.entries | garbled,
            "ages": copy.ages(copy.entries, time.monotonic()),
            "stamp": self.node.stamp,
        }

    def op_merge_state(self, entries, ages):
        for key, entry in entries.items():
            assert self.world.is_sound(key, entry), "what it writes would be read as damaged"
        if self.node.sickness == "unreadable":
            raise Refusal("fleet.json cannot be written")
        return self.node.merge(entries, ages)

    def op_discard_state(self, stamp):
        if stamp == self.node.stamp:
            self.node.copy, self.node.stamp = Copy(), None

    def op_launch(self, id):
        if id not in self.node.replicas:
            raise Refusal(f"there is no replica {id}")
        return {**self.node.replicas[id]["launch"], "ports": {}, "mark": "", "started_at": 0}

    def op_start(self, launch, secrets):
        node, replica, preparing = self.node, launch["replica"], launch.get("prepare_only")
        if node.slurm:
            holding.require_free(node.slurm, launch["cards"])
        existing = node.replicas.get(replica["id"], {"state": "absent"})
        if existing["state"] == "draining":
            raise Refusal("it is still stopping")
        if existing["state"] in LIVE and (preparing or not existing["prepare_only"]):
            return
        try:
            admit(launch, [other["launch"] for other in node.live() if not other["orphan"]], lambda: node.survey)
        except Refusal as refusal:
            self.world.tally["start", "refused for room"] += refusal.kind is ErrorKind.REFUSED
            raise
        times = {
            "since": self.node.clock(),
            "started_at": self.node.clock(),
            "ready_at": None,
            "due": self.world.soon(),
        }
        own = {"prepare_only": bool(preparing), "launch": launch}
        node.replicas[replica["id"]] = {**NEW_VIEW, **replica, **times, **own}

    op_start_job = op_start

    def op_stop(self, id, grace, standby):
        replica = self.node.replicas.get(id)
        if replica and replica["state"] not in ("draining", "done"):
            self.node.become(replica, "draining", stopper=self)
            replica.update(due=self.world.soon(), standby=standby)

    def op_forget(self, ids):
        for id in ids:
            if self.node.replicas.get(id, {}).get("state") in ("failed", "stopped", "done"):
                del self.node.replicas[id]
        self.node.artifacts -= set(ids)

    def op_release(self, id):
        self.op_launch(id)
        self.node.replicas[id]["go"] = True

    def op_load(self, id, adapters, checks):
        self.op_launch(id)
        assert {adapter["id"] for adapter in adapters.values()} <= self.node.artifacts
        self.node.replicas[id]["adapters"] = {name: adapter["id"] for name, adapter in adapters.items()}

    def op_artifact_manifest(self, item):
        """Artifacts have no files."""
        if item not in self.node.artifacts:
            raise Refusal(f"{item} is not here")
        return {}

    def op_artifact_begin(self, item, manifest):
        return {}

    def op_artifact_finish(self, item):
        self.node.artifacts.add(item)

    def op_slurm_offer(self):
        self._change_slurm(lending.offer)

    def op_slurm_lend(self, **terms):
        self._change_slurm(lending.lend, **terms | {"forget": False})

    def op_slurm_reclaim(self, **terms):
        self._change_slurm(lending.reclaim, **terms)

    def op_slurm_requeue(self, gpus):
        self._change_slurm(lending.requeue, uuids=gpus)

    def op_slurm_acquire(self, **terms):
        self._change_slurm(holding.acquire, **terms)

    def op_slurm_settle(self, **terms):
        self._change_slurm(holding.settle, **terms)

    def _change_slurm(self, change, **terms):
        with patch.object(lending.claims, "anything_runs", self.node.live):
            try:
                change(self.node.slurm, **terms)
            finally:
                self.node.slurm.refresh()

    def op_drain(self, on):
        self.node.draining_since = (self.node.draining_since or self.node.clock()) if on else None


class Dialer:
    def __init__(self, controller):
        self.controller = controller

    def dial(self, cluster, node):
        target = self.controller.world.nodes[node.name]
        if not self.controller.world.connected(self.controller, target):
            raise Unreachable("no answer")
        return Link(self.controller, target)

    def in_background(self, dial):
        dial()
        return lambda: None
