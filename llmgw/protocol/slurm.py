"""The Slurm parts of orders and reports, and how the planner and the agent both read a node's state in Slurm."""

from __future__ import annotations

import re

OWN_REASON = "llmgw:"
DRAIN_REASON = f"{OWN_REASON} serving models"
# Slurm's own words for a node that it lost sight of. Any other reason is a person's, or names a fault.
_ABSENCES = ("Not responding", "Node unexpectedly rebooted")


class SlurmNodeState:
    """A node's state and reason in Slurm, and the number of its jobs, read for what they allow."""

    def __init__(self, state: str | None, reason: str | None, jobs: int | None) -> None:
        flags, reason = set(re.findall("[A-Z_]+", (state or "").upper())), reason or ""
        drained, down = bool(flags & {"DRAIN", "DRAINED", "DRAINING", "FAIL"}), "DOWN" in flags
        self.busy = bool(jobs or flags & {"ALLOCATED", "MIXED", "COMPLETING"})
        # Just after slurmctld starts, every node is UNKNOWN, whatever runs on it.
        self.known = self.busy or (jobs is not None and "UNKNOWN" not in flags)
        self.ours = (drained or down) and reason.startswith(OWN_REASON)
        self.absent = down and not drained and reason.startswith(_ABSENCES)
        self.theirs = (drained or down) and not (self.ours or self.absent)
        # One that is only absent may come back by itself, so it counts as taking jobs.
        self.takes_jobs = bool(state) and not (self.ours or self.theirs)
        self.free = self.known and not self.busy and not self.takes_jobs
