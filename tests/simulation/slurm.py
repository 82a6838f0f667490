"""A site's Slurm in memory, as one node's watcher and client. The code that lends and reclaims is the agent's own."""

from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import OWN_REASON, SlurmNodeState


class Slurmd:
    slurmd_is_absent = False

    def __init__(self, node):
        self._node, self._world = node, node.world
        self.name, self.client, self.marks, self.running = node.name, self, {}, []
        self.reason, self.down, self.reservation = None, False, None
        self.refresh()

    def tick(self):
        world = self._world
        world.tally["Slurm job", "ended"] += sum(end <= self._world.now for end in self.running)
        self.running = [end for end in self.running if end > self._world.now]
        end = self._world.now + world.rng.choice([5, 30, 90])
        fits = not self.reservation or end < self.reservation
        if world.pending and self._node.up and fits and not (self.reason or world.slurm_down or self.running):
            world.pending -= 1
            self.running.append(end)
        if world.chance(0.4):  # so a report may be out of date
            self.refresh()

    def reboot(self):
        self.running, self.down = [], not self.reason or self.down
        self.reason = self.reason or "Node unexpectedly rebooted"

    def now(self):
        return self._node.clock()

    def mark(self, **changes):
        self.marks = self.marks | changes

    def refresh(self):
        try:
            pending = self._world.pending
            self._answer = {
                **self.node(self.name),
                "queue": {"jobs": pending, "starved": pending, "widest": 1, "busy": []},
            }
        except Refusal as refusal:
            self._answer = {"jobs": len(self.running) or None, "error": str(refusal)}
        return SlurmNodeState(*map(self._answer.get, ("state", "reason", "jobs")))

    def report(self):
        return {key: value for key, value in (self._answer | self.marks).items() if value is not None}

    def _answering(self):
        if self._world.slurm_down:
            raise Refusal("Slurm's controller does not answer")

    def node(self, name):
        self._answering()
        drained = self.reason and not self.reason.startswith("Node")
        state = ("DOWN" if self.down else "MIXED" if self.running else "IDLE") + "+DRAIN" * bool(drained)
        return {"state": state, "reason": self.reason, "jobs": len(self.running)}

    def jobs(self, name):
        return {str(end): "" for end in self.running}

    def ask(self, *words):
        self._answering()
        return f"ReservationName=llmgw-{self.name} " * bool(self.reservation)

    def drain(self, name):
        self._answering()
        assert self.reason != "bad fan", "rule 9: an administrator's drain was overwritten"
        self.reason = f"{OWN_REASON} serving models"

    def control(self, verb, *words):
        self._answering()
        if verb == "update":
            assert self.reason != "bad fan", "rule 9: an administrator's drain was lifted"
            self.reason, self.down = None, False
        elif verb == "requeue":
            assert any(c and c.slurm.requeue_after for c in self._world.commits), "a job was requeued with no deadline"
            self.running = []
        else:
            self.reservation = self._world.now + int(words[3].partition("+")[2]) if verb == "create" else None
