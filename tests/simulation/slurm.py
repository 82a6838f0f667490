"""A site's Slurm in memory, as one node's watcher and client. The code that lends and reclaims is the agent's own.

As the real one does, it gives a job the free GPU with the lowest index, and runs the Prolog before each job.
"""

from dataclasses import dataclass
from itertools import count
from math import inf

from llmgw.agent.slurm.placeholders import Placeholder
from llmgw.agent.slurm.view import gpus_view
from llmgw.agent.slurm.watcher import SlurmWatcher
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import DRAIN_REASON

FIRST_LIMIT = 600
FORGOTTEN_AFTER = 30
NAMES = [f"n{number}" for number in range(7)]  # any node suits its jobs


@dataclass
class Job:
    id: str
    state: str
    ends: float = inf
    gpus: tuple = ()
    reason: str = "JobHeldUser"


class Slurmd(SlurmWatcher):
    slurmd_is_absent, is_blind = False, False
    name = marks = client = holder = None

    def __init__(self, node):
        self._node, self._world, self._ids = node, node.world, map(str, count(1))
        self.name, self.client, self.holder, self.marks = node.name, self, self, {}
        self.running, self.own, self.allowed, self.placeholders = [], [], (), ()
        self.reason, self.down, self.reservation = None, False, None
        self._uuids = [gpu.uuid for gpu in node.seen.gpus] if self._world.lends_gpus else []
        self.refresh()

    def tick(self):
        world, now = self._world, self._world.now
        world.tally["Slurm job", "ended"] += sum(job.ends <= now for job in self.running)
        self.running = [job for job in self.running if job.ends > now]
        self.own = [job for job in self.own if job.gpus or job.ends + FORGOTTEN_AFTER > now]
        for job in self.own:
            if job.gpus and job.ends <= now:
                self.end(job, "TIMEOUT")
        end = now + world.rng.choice([5, 30, 90])
        if self._node.up and not (self.reason or world.slurm_down):
            self._start_placeholders()
            if world.pending and (not self.reservation or end < self.reservation) and not self.reason:
                self._start_a_job(end)
        if world.chance(0.4):  # so a report may be out of date
            self.refresh()
            if self.marks.get("sharing"):
                self.guard()
                self.mark(preempted=self.marks.get("preempted") or self._answer.get("preempted"))

    def _free(self):
        taken = {index for job in (*self.running, *self.own) for index in job.gpus}
        return [index for index in range(len(self._uuids)) if index not in taken]

    def _start_placeholders(self):
        for job in self.own:
            may_start = job.state == "PENDING" and job.reason != "JobHeldUser"
            if may_start and (free := self._free()) and not (self.reservation and self.reservation < self._world.now):
                job.state, job.gpus, job.ends = "RUNNING", (free[0],), self._world.now + FIRST_LIMIT
                if not self._passes_prolog(job):
                    self.end(job, "FAILED")

    def _start_a_job(self, end):
        gpus = tuple(self._free()[: self._world.rng.choice([1, 1, 2])]) if self._uuids else ()
        job = Job(next(self._ids), "RUNNING", end, gpus)
        if (gpus if self._uuids else not self.running) and self._passes_prolog(job):
            self._world.pending -= 1
            self._world.tally["Slurm job", "beside a replica"] += bool(self._node.live())
            self.running.append(job)

    def _passes_prolog(self, job):
        """Only a site that lends single GPUs has the line in its Prolog."""
        if not self._world.lends_gpus or not (self._node.live() or self.allowed) or f"job{job.id}" in self.allowed:
            return True
        if {"cpu", *map(str, job.gpus)} <= set(self.allowed):
            return True
        self._world.tally["Slurm job", "refused"] += 1
        self.reason = DRAIN_REASON
        return False

    def end(self, placeholder, state):
        placeholder.state, placeholder.gpus, placeholder.ends = state, (), self._world.now

    def shares_a_gpu(self):
        """Judged apart from anything that llmgw knows."""
        live = self._node.live()
        if not (self._uuids and self.marks.get("sharing")):
            return bool(self.running and live)
        taken = {self._node.seen.gpus[index].index for job in self.running for index in job.gpus}
        return any(taken.intersection(replica["gpus"]) for replica in live)

    def reboot(self):
        self.running, self.allowed, self.down = [], (), not self.reason or self.down
        self.reason = self.reason or "Node unexpectedly rebooted"
        for job in self.own:
            if job.gpus:
                self.end(job, "NODE_FAIL")

    def now(self):
        return self._node.clock()

    def mark(self, **changes):
        self.marks = self.marks | changes

    def gpus_in_use(self):
        live = self._node.live()
        return None if any(r["orphan"] for r in live) else {uuid for r in live for uuid in r["launch"]["cards"]}

    def _allow(self, names):
        self.allowed = names

    def refresh(self):
        sharing, pending = self.marks.get("sharing"), self._world.pending
        if self._world.slurm_down:
            jobs = None if sharing else len(self.running) or None
            self._answer = {"jobs": jobs, "error": "Slurm's controller does not answer", "sharing": sharing}
            return self.node_state
        node = self.node(self.name)
        self.placeholders = [Placeholder(j.id, j.state, j.reason, j.ends < inf, j.gpus) for j in self.own]
        self._answer = {
            "state": node["State"],
            "reason": node["Reason"],
            "jobs": len(self.running),
            "sharing": sharing or any(each.is_live for each in self.placeholders) or None,
            "queue": {"jobs": pending, "starved": pending, "widest": 1, "busy": [], "wanted": NAMES},
        }
        if self._uuids:
            allocated = set(range(len(self._uuids))).difference(self._free())
            self._answer["gpus"] = gpus_view(self._uuids, allocated, self.placeholders, None)
            self._with_preempted(self._answer)
        return self.node_state

    def report(self):
        return {key: value for key, value in (self.marks | self._answer).items() if value is not None}

    def _answering(self):
        if self._world.slurm_down:
            raise Refusal("Slurm's controller does not answer")

    def node(self, name):
        self._answering()
        drained, busy = (
            self.reason and not self.reason.startswith("Node"),
            self.running or any(j.gpus for j in self.own),
        )
        return {
            "State": ("DOWN" if self.down else "MIXED" if busy else "IDLE") + "+DRAIN" * bool(drained),
            "Reason": self.reason,
        }

    def squeue(self, *_, columns):
        self._answering()
        return [{"JobId": job.id, "JobState": job.state} for job in (*self.running, *self.own)]

    def show(self, what, id=None):
        self._answering()
        if what == "reservation":
            return f"ReservationName=llmgw-{self.name} " * bool(self.reservation)
        gpus = next(",".join(map(str, job.gpus)) for job in self.running if job.id == id)
        shown = f"JobId={id}\n JobState=RUNNING\n NodeList={self.name}\n"
        return shown + f" Nodes={self.name} CPU_IDs=0 GRES=gpu:1(IDX:{gpus})\n"

    def drain(self, name):
        self._answering()
        assert self.reason != "bad fan", "rule 9: an administrator's drain was overwritten"
        self.reason = DRAIN_REASON

    def control(self, verb, *words):
        self._answering()
        if verb == "update":
            assert self.reason != "bad fan", "rule 9: an administrator's drain was lifted"
            self.reason, self.down = None, False
        elif verb == "requeue":
            assert any(c and c.slurm.requeue_after for c in self._world.commits), "a job was requeued with no deadline"
            self.running = [job for job in self.running if job.id not in words]
        else:
            self.reservation = self._world.now + int(words[3].partition("+")[2]) if verb == "create" else None

    def submit(self, args):
        self._answering()
        self.own.append(Job(next(self._ids), "PENDING"))
        return self.own[-1].id

    def _each(self, ids):
        if ids:
            self._answering()
        return [job for job in self.own if job.id in ids]

    def begin(self, ids):
        for job in self._each(ids):
            job.reason = "Resources"

    def lift_limits(self, ids):
        for job in self._each(ids):
            job.ends = inf

    def cancel(self, ids):
        for job in self._each(ids):
            self.end(job, "CANCELLED")
