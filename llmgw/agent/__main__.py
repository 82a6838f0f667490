"""Runs one of the agent's child programs, named by the first argument."""

from __future__ import annotations

import sys
from importlib import import_module

PROGRAMS = {
    "supervise": "llmgw.agent.supervisor.main",
    "prepare": "llmgw.agent.prepare.main",
    "examine": "llmgw.agent.examine",
    "slurm-setup": "llmgw.agent.slurm.setup",
}

import_module(PROGRAMS[sys.argv[1]]).main(*sys.argv[2:])
