"""What each step about Slurm does."""

import time
from dataclasses import asdict

from llmgw.agent.wire import Json
from llmgw.control.secrets import reveal_all
from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.slurm import Lend, Offer, Reclaim, Requeue, SlurmConfigure


@handles(Offer)
def offer(context: StepContext, step: Offer) -> Waiting:
    yield from context.order(step.node, "slurm", action="offer")


@handles(Lend)
def lend(context: StepContext, step: Lend) -> Waiting:
    yield from context.order(
        step.node, "slurm", action="lend", reserve_from=step.reserve_from, forget=step.forget, now=time.time()
    )


@handles(Reclaim)
def reclaim(context: StepContext, step: Reclaim) -> Waiting:
    yield from context.order(step.node, "slurm", action="reclaim", withdraw=step.withdraw, now=time.time())


@handles(Requeue)
def requeue(context: StepContext, step: Requeue) -> Waiting:
    yield from context.order(step.node, "slurm", action="requeue")


def _configuration(desired: Desired, snapshot: Snapshot, step: SlurmConfigure, key: str | None) -> Json:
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


@handles(SlurmConfigure)
def configure(context: StepContext, step: SlurmConfigure) -> Waiting:
    plan_context, session = context.plan_context, context.sessions[step.node]

    def until_idle() -> Waiting:
        while session.require_link() and (doing := (session.report["slurm"] or {}).get("doing")):
            plan_context.tell(step, doing, None)
            yield

    yield from until_idle()
    own, donor = _setup_of(context, step.node), _setup_of(context, step.key_from or step.node)
    if own.get("digest") == step.digest and own.get("key") == donor.get("key"):
        return  # an earlier apply began it
    copied = step.key_from and step.key_from != step.node
    key = context.sessions[step.key_from].require_link().call("munge_key") if step.key_from and copied else None
    order = _configuration(plan_context.desired, plan_context.snapshot, step, key)
    yield from context.order(step.node, "slurm_configure", order=order)
    context.committed = True
    yield from until_idle()
    if failed := (session.report["slurm"] or {}).get("failed"):
        raise LlmgwError(failed["message"])


def _setup_of(context: StepContext, node: str) -> Json:
    return dict((context.sessions[node].report["slurm"] or {}).get("setup", {}))
