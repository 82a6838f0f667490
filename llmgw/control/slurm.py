"""From the config and a step to what an agent is told about Slurm."""

import time
from dataclasses import asdict

from llmgw.agent.wire import Json
from llmgw.control.secrets import reveal_all
from llmgw.model.desired import Desired
from llmgw.model.plan import Lend, Reclaim, SlurmConfigure, Step
from llmgw.model.snapshot import Snapshot


def interest(desired: Desired, node: str) -> Json:
    """The queue is watched by the controller, or where the config names none, by two of the pool."""
    slurm = desired.slurm
    if not slurm or (node not in slurm.nodes and node != slurm.controller):
        return {}
    scouts = (slurm.controller,) if slurm.controller else slurm.pool[:2]
    queue = bool(slurm.pool and not slurm.managed and node in scouts)
    return {"name": slurm.nodes.get(node), "managed": slurm.managed, "bin": slurm.bin, "queue": queue}


def terms(step: Step) -> Json:
    if isinstance(step, Lend):
        return {"reserve_from": step.reserve_from, "forget": step.forget, "now": time.time()}
    return {"withdraw": step.withdraw, "now": time.time()} if isinstance(step, Reclaim) else {}


def configuration(desired: Desired, snapshot: Snapshot, step: SlurmConfigure, key: str | None) -> Json:
    slurm, env = desired.slurm, desired.node_named[step.node].env
    return {
        **{name: getattr(step, name) for name in ("controller", "slurmd", "conf_server", "files", "head", "digest")},
        "name": step.node,
        "key": key,
        "abandon": bool(slurm and slurm.abandon_queue_of == step.node),
        "containers": asdict(slurm.containers) if step.containers and slurm and slurm.containers else None,
        "shared_path": desired.shared_path,
        "cards": bool(step.slurmd and snapshot.node_named[step.node].gpus),
        "env": {name: value for name, value in env.items() if isinstance(value, str)},
        "secrets": reveal_all({k: v for k, v in env.items() if k.upper().endswith("_PROXY")}, desired.root),
    }
