"""The check in Slurm's Prolog that keeps a job off llmgw's GPUs, and the claims that it reads.

While anything of llmgw's runs, the check refuses every job that no `lent:` claim allows. There is one for jobs as such
(`cpu`), one for each GPU with nothing of llmgw's on it (by Slurm's index), and one for each placeholder job. A process
that only sleeps holds them, so that they outlast the agent. If it is lost, jobs are refused, and no GPU is shared.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from llmgw.agent import procs, sockets
from llmgw.agent.home import Home
from llmgw.agent.slurm import fields, machine
from llmgw.agent.slurm.fields import Fields
from llmgw.protocol.slurm import DRAIN_REASON

SCRIPT = machine.ROOT / "guard"  # the Prolog of a Slurm that llmgw manages
JUDGES_BY_GPU = "lent:job$SLURM_JOB_ID:"  # a part of the line that the line of earlier releases lacks
JUDGES_BY_NODE = "@llmgw:busy:"
_HOLDER = "LLMGW_SLURM_LENT"


def prolog_line(scontrol: str = "scontrol") -> str:
    """It drains the node itself, since Slurm would drain it for a reason that is not llmgw's to lift."""
    drain = f"{shlex.quote(scontrol)} update NodeName=$SLURMD_NODENAME State=DRAIN Reason='{DRAIN_REASON}'"
    return (
        '(has() { grep -qE " @llmgw:$1" /proc/net/unix; }; '
        f"has '(busy|lent):' || timeout 5 grep -qsz ^{procs.CONTAINER_VARIABLE}= /proc/[0-9]*/environ || exit 0; "
        f'has "{JUDGES_BY_GPU}" && exit 0; '
        "IFS=,; for gpu in cpu ${SLURM_JOB_GPUS-${CUDA_VISIBLE_DEVICES-}}; do "
        f'has "lent:$gpu:" || {{ {drain}; exit 1; }}; done) || exit 1'
    )


def prolog_text(config: Fields, folder: Path) -> str:
    """What the node's Prologs say, without comments. Raises OSError if one cannot be read."""
    patterns = (os.path.join(folder, name) for name in fields.words(config.get("Prolog", "")))
    paths = [path for pattern in patterns for path in glob.glob(pattern) or [pattern]]
    text = re.sub(r"(?m)^\s*#.*", "", "\n".join(Path(path).read_text(errors="replace") for path in paths))
    return text + SCRIPT.read_text() if str(SCRIPT) in text else text


def allow(home: Home, names: Collection[str]) -> None:
    """Replaces this home's claims. Those that stay have no gap, and those that go are gone when it returns."""
    held = (name.split(":") for name in sockets.held("lent:"))
    if sorted(parts[1] for parts in held if parts[2:3] == [home.identity]) == sorted(names):
        return
    earlier = {each for each in procs.running() if procs.environment(each.pid).get(_HOLDER) == home.identity}
    with ExitStack() as stack:
        taken = (sockets.take(f"lent:{name}:{home.identity}:{sockets.unique()}") for name in names)
        if claims := [stack.enter_context(claim).fileno() for claim in taken if claim]:
            holder = subprocess.Popen(
                ["sleep", "infinity"],
                env={"PATH": machine.PATH, _HOLDER: home.identity},
                cwd="/",
                start_new_session=True,
                pass_fds=claims,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            threading.Thread(target=holder.wait, daemon=True).start()
    procs.kill_all(lambda: {each for each in earlier if each.alive()}, timeout=5)
