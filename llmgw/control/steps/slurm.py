"""What each step about Slurm does."""

import time

from llmgw.control.downloads import plain
from llmgw.control.secrets import reveal_all
from llmgw.control.steps.context import StepContext, Waiting, handles
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError
from llmgw.model.slurm import Containers
from llmgw.model.snapshot import Snapshot
from llmgw.model.steps.slurm import Hold, Lend, Offer, Reclaim, Requeue, SlurmConfigure
from llmgw.protocol.agent import Agent
from llmgw.protocol.downloads import with_both_cases
from llmgw.protocol.slurm import (
    ContainerTools,
    HoldRequest,
    Release,
    SetupView,
    SlurmNodeState,
    SlurmReport,
    SlurmSetupRequest,
)

SLURM_ACTS_IN = 30.0


@handles(Offer)
def offer(context: StepContext, step: Offer) -> Waiting:
    yield from context.change(step.node, Agent.slurm_offer)


@handles(Lend)
def lend(context: StepContext, step: Lend) -> Waiting:
    yield from context.change(
        step.node, Agent.slurm_lend, reserve_from=step.reserve_from, forget=step.forget, now=time.time()
    )


@handles(Reclaim)
def reclaim(context: StepContext, step: Reclaim) -> Waiting:
    yield from context.change(step.node, Agent.slurm_reclaim, withdraw=step.withdraw, fence=step.fence, now=time.time())


@handles(Requeue)
def requeue(context: StepContext, step: Requeue) -> Waiting:
    uuids = context.snapshot.node_named[step.node].uuids_of(step.gpus)
    yield from context.change(step.node, Agent.slurm_requeue, gpus=uuids)


@handles(Hold)
def hold(context: StepContext, step: Hold) -> Waiting:
    session, slurm = context.sessions[step.node], context.desired.slurm
    request: HoldRequest = {
        "gpus": context.snapshot.node_named[step.node].uuids_of(step.gpus),
        "args": slurm.placeholder_args if slurm else (),
        "reserve_from": step.reserve_from,
        "digest": step.digest,
    }
    yield from context.change(step.node, Agent.slurm_acquire, request=request, now=time.time())
    context.committed, deadline = True, time.monotonic() + SLURM_ACTS_IN
    while session.require_link() and _slurm_is_at_it(session.report["slurm"] or {}, request):
        if time.monotonic() > deadline:
            break
        context.plan_context.progress(step, "waiting for Slurm", None)
        yield
    yield from context.change(step.node, Agent.slurm_settle, request=request)


def _slurm_is_at_it(report: SlurmReport, request: HoldRequest) -> bool:
    """Whether Slurm has yet to start placeholder jobs on GPUs that are free, or to clean up after those that ended."""
    if not request["gpus"]:
        return SlurmNodeState(report.get("state"), None, report.get("jobs")).busy
    gpus = report.get("gpus")
    return bool(gpus and gpus["pending"] and set(request["gpus"]).difference(gpus["held"], gpus["taken"]))


def _setup_request(desired: Desired, snapshot: Snapshot, step: SlurmConfigure, key: str | None) -> SlurmSetupRequest:
    slurm, node = desired.slurm, desired.node_named[step.node]
    env = {**node.env, **with_both_cases(node.download_env)}
    return {
        "cluster": desired.name,
        "name": step.node,
        "digest": step.digest,
        "controller": step.controller,
        "slurmd": step.slurmd,
        "conf_server": step.conf_server,
        "head": step.head,
        "files": step.files,
        "key": key,
        "abandon": bool(slurm and slurm.abandon_queue_of == step.node),
        "containers": _tools(slurm.containers) if step.containers and slurm and slurm.containers else None,
        "shared_path": desired.shared_path,
        "has_gpus": bool(step.slurmd and snapshot.node_named[step.node].gpus),
        "env": plain(env),
        "secrets": reveal_all({k: v for k, v in env.items() if k.upper().endswith("_PROXY")}, desired.root),
    }


@handles(SlurmConfigure)
def configure(context: StepContext, step: SlurmConfigure) -> Waiting:
    plan_context, session = context.plan_context, context.sessions[step.node]

    def until_idle() -> Waiting:
        while session.require_link() and (doing := (session.report["slurm"] or {}).get("doing")):
            plan_context.progress(step, doing, None)
            yield

    yield from until_idle()
    own, source = _setup_of(context, step.node), _setup_of(context, step.key_from or step.node)
    if own and own["digest"] == step.digest and own["key"] == (source and source["key"]):
        return  # an earlier apply began this setup, and it has finished
    key = None
    if step.key_from and step.key_from != step.node:
        key = yield from context.sessions[step.key_from].ask(Agent.munge_key)
    request = _setup_request(plan_context.desired, plan_context.snapshot, step, key)
    yield from context.change(step.node, Agent.slurm_configure, request=request)
    context.committed = True
    yield from until_idle()
    if failed := (session.report["slurm"] or {}).get("failed"):
        raise LlmgwError(failed["message"])


def _setup_of(context: StepContext, node: str) -> SetupView | None:
    return (context.sessions[node].report["slurm"] or {}).get("setup")


def _tools(containers: Containers) -> ContainerTools:
    enroot, pyxis = (
        Release(version=r.version, url=r.url, sha256=r.sha256) for r in (containers.enroot, containers.pyxis)
    )
    return {"enroot": enroot, "pyxis": pyxis, "nvidia_repository": containers.nvidia_repository}
