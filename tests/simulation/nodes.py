"""A node in memory: its GPUs, its records, and what its replicas and trainers do as time passes."""

import time
from dataclasses import asdict
from math import inf

from llmgw.protocol.cluster_state import Copy
from tests.simulation.slurm import Slurmd

LIVE = ("starting", "ready", "draining", "waiting", "running")


class Node:
    def __init__(self, world, seen, ahead=0):
        self.world, self.name, self.seen = world, seen.name, seen
        self._gpus = [asdict(gpu) for gpu in seen.gpus]
        self.ahead, self.sickness = ahead, None
        self.up, self.replicas, self.links = True, {}, []
        self.lease, self.copy, self.stamp, self.draining_since = {"epoch": 0}, Copy(), None, None
        self.artifacts = set()
        self.slurm = Slurmd(self) if world.has_slurm else None

    def clock(self):
        """A node's clock may be wrong, and never jumps."""
        return self.world.now + self.ahead

    @property
    def survey(self):
        """An orphan's VRAM looks like that of any other process."""
        gpus = self._gpus
        for orphan in (replica for replica in self.replicas.values() if replica["orphan"]):
            gpus = [
                {**gpu, "foreign_mib": min(gpu["foreign_mib"] + (orphan["share_mib"] or inf), gpu["memory_mib"])}
                if gpu["index"] in orphan["gpus"]
                else gpu
                for gpu in gpus
            ]
        return {"gpus": gpus, "cuda": None, "driver_error": None}

    def lose_record(self):
        """One of its records is damaged, which for an agent is the same as gone."""
        serving = [r for r in self.live() if r["state"] == "ready"]
        match self.world.rng.randrange(3):
            case 0:
                self.copy, self.stamp = Copy(), None
            case 1:
                self.lease, self.world.epochs[self.name] = {"epoch": 0}, 0
            case 2 if serving:
                self.become(orphan := self.world.rng.choice(serving), "starting")
                orphan.update(orphan=True, due=inf)

    @property
    def entries(self):
        return self.copy.entries

    def merge(self, entries, ages):
        before = self.stamp
        if self.copy.merge(entries, ages, time.monotonic()) | self.copy.expire(time.monotonic()):
            self.stamp = str(next(self.world.stamps))
        return {"before": before, "after": self.stamp}

    def live(self):
        return [r for r in self.replicas.values() if r["state"] in LIVE and not r["prepare_only"]]

    def overbooked(self):
        """Written apart from the admission rule, which it checks."""
        for gpu in self.seen.gpus:
            shares = [replica["share_mib"] for replica in self.live() if gpu.index in replica["gpus"]]
            if (None in shares and len(shares) > 1) or sum(filter(None, shares)) + gpu.foreign_mib > gpu.memory_mib:
                return True
        return False

    def become(self, replica, state, message="", cause=None, stopper=None):
        if replica["state"] == "ready":
            self.world.fell(replica, stopper)
        replica.update(state=state, since=self.clock(), message=message, cause=cause)

    def reboot(self, up):
        self.up = up
        if self.slurm:
            self.slurm.reboot()
        for link in list(self.links):
            link.close("the connection was lost")
        for id, replica in list(self.replicas.items()):
            if replica["state"] == "draining":
                self._stopped(id)
            elif replica["orphan"]:
                del self.replicas[id]
            elif replica["state"] in LIVE:
                self.become(replica, "failed", "the node restarted", "node")

    def _stopped(self, id):
        if self.replicas[id].get("standby") and not self.replicas[id]["orphan"]:
            self.artifacts |= {self.replicas[id]["launch"].get("checkpoint")} - {None}
            self.become(self.replicas[id], "stopped")
        else:
            del self.replicas[id]

    def _train(self, trainer):
        launch, state = trainer["launch"], trainer["state"]
        if trainer["due"] > self.world.now:
            return
        if state in ("starting", "waiting"):
            held = launch["forms"] and not trainer.get("go")
            trainer.update(state="waiting" if held else "running", due=0 if held else self.world.soon() + 20)
        elif state == "running":
            self.become(trainer, "done")
            self.artifacts |= {launch["output"]} - {None}

    def tick(self):
        if self.slurm:
            self.slurm.tick()
        for id, replica in list(self.replicas.items()):
            if "job" in replica and replica["state"] != "draining":
                self._train(replica)
                continue
            if replica["state"] == "ready" and "--flaky" in replica["launch"]["command"]["argv"]:
                if self.clock() > replica["ready_at"] + 10:
                    self.become(replica, "failed", "it failed under traffic", "engine")
                continue
            if replica["due"] > self.world.now or replica["state"] not in ("starting", "draining"):
                continue
            if replica["state"] == "draining" or replica["prepare_only"]:
                self._stopped(id)
            elif "--broken" in replica["launch"]["command"]["argv"]:
                self.become(replica, "failed", "it exited", "engine")
            else:
                self.become(replica, "ready")
                replica["ready_at"] = self.clock()
