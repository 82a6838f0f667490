"""`llmgw doctor --engines`: which engines a node would run, and what a trial of each finds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from llmgw.control import launch as launches
from llmgw.control.doctor.diagnosis import diagnose
from llmgw.control.doctor.findings import Finding, Level
from llmgw.control.downloads import THIS_COMMAND, downloads
from llmgw.control.fleet.session import NodeSession
from llmgw.control.secrets import reveal_all
from llmgw.engines import engine_named
from llmgw.engines.base import Placed
from llmgw.engines.trial import TINY_MODEL, TRIAL_MIB
from llmgw.model.desired import Desired, Model, Node, Policy
from llmgw.model.digest import digest
from llmgw.model.gpus import gpu_class_of
from llmgw.model.snapshot import SeenGpu, SeenNode
from llmgw.model.steps.replicas import Start
from llmgw.planner.state.drivers import lack, usable_gpus
from llmgw.protocol.admission import Vram
from llmgw.protocol.agent import Agent
from llmgw.protocol.doctor import StageFailed, StagePassed
from llmgw.protocol.errors import ErrorKind
from llmgw.protocol.launch import Trial, TrialLaunch
from llmgw.transport.link import Refused

MODEL = "trial"
_PASSED = {
    "install": "it is installed. It was not started, since no tiny model is known to suit it",
    "imports": "it is installed, and loads",
    "gpu": "it sees the GPU that it is given",
    "kernels": "it builds its kernels",
    "answer": "it starts and answers",
}
_FAILED = {
    "install": "it cannot be installed",
    "imports": "it does not load",
    "gpu": "it cannot use its GPU",
    "kernels": "it cannot build its kernels",
    "model": "its tiny model cannot be prepared",
    "start": "it does not start",
    "answer": "it does not answer as it should",
}


def try_engines(
    desired: Desired, session: NodeSession, seen: SeenNode, progress: Callable[[str], None]
) -> Iterator[Finding]:
    trials = _trials(desired.models, desired.policy, session.node, seen)
    if not trials:
        yield Finding("engines", Level.OK, "no model of the catalog can run here, so no engine was tried")
    for placed in trials:
        engine, title = engine_named(placed.profile.engine), _title(placed)
        if placed.gpus or engine.installs_for_cpu or not placed.settings.is_installed:
            findings = _run(desired.root, session, seen, placed, progress)
        else:
            fix = f'add "gpu: {{}}" to its profile, or set engines.{engine.name}.command'
            findings = iter([Finding("", Level.PROBLEM, "the build that llmgw installs needs a GPU", fix)])
        yield from (
            replace(found, check=placed.profile.engine, message=f"{title}: {found.message}") for found in findings
        )


def _trials(models: Sequence[Model], policy: Policy, node: Node, seen: SeenNode) -> list[Placed]:
    """One trial for each build of an engine and each GPU class that it would run on, on the GPU with most free VRAM."""
    found: dict[object, Placed] = {}
    for profile in (p for model in models if node.matches(model.node_selector) for p in model.profiles):
        if lack(profile, node, seen):
            continue
        image = profile.settings_on(node).image
        runtime = image and seen.runtime_for(node, image)
        usable = sorted(usable_gpus(profile, node, seen), key=lambda gpu: -_free_mib(node, seen, gpu))
        for gpus in [(gpu,) for gpu in usable] if profile.need else [()]:
            tiny = replace(engine_named(profile.engine).trial_profile(profile), start_timeout=profile.start_timeout)
            placed = Placed(MODEL, tiny, node, gpus, policy=policy, cuda=seen.cuda, arch=seen.arch, runtime=runtime)
            found.setdefault(_identity(placed), placed)
    return list(found.values())


def _identity(placed: Placed) -> str:
    custom_nodes = placed.profile.workflow and placed.profile.workflow.nodes
    return f"{placed.profile.engine}-{digest([_title(placed), placed.settings, custom_nodes])}"


def _title(placed: Placed) -> str:
    settings = placed.settings
    copy = settings.command[0] if settings.command else engine_named(placed.profile.engine).version(settings)
    copy = settings.image.partition("@")[0] if settings.image else copy
    where = gpu_class_of(placed.gpus[0].name, placed.gpus[0].memory_mib) if placed.gpus else "the CPU"
    return f"{copy} on {where}"


def _free_mib(node: Node, seen: SeenNode, gpu: SeenGpu) -> int:
    """The GPU's free VRAM. It counts as 0 on a node where Slurm runs jobs, or may start a job."""
    slurm = seen.slurm
    if slurm and slurm.state and (slurm.sharing or not slurm.node_state.usable):
        return 0
    holders = [(holder.gpus, holder.share_mib) for holder in seen.replicas if holder.live]
    holders += [(holder.gpus, holder.share_mib) for holder in seen.trainers if holder.live]
    vram = Vram(gpu.memory_mib, gpu.foreign_mib, node.reserve_mib)
    for gpus, limit in holders:
        if gpu.index in gpus:
            vram.book(limit)
    return vram.free


def _run(
    config_root: str, session: NodeSession, seen: SeenNode, placed: Placed, progress: Callable[[str], None]
) -> Iterator[Finding]:
    has_room = all(_free_mib(session.node, seen, gpu) >= TRIAL_MIB for gpu in placed.gpus)
    launch = _launch(placed, has_room and not placed.settings.declared)
    secrets = reveal_all(launches.secrets_of(launch), config_root)
    doing = None
    try:
        for chunk in session.require_link().submit(Agent.trial, launch=launch, secrets=secrets).chunks():
            if chunk.get("doing", doing) != doing:
                doing = chunk["doing"]
                progress(f"{placed.profile.engine} {_title(placed)}: {doing}")
            for stage, result in sorted(chunk.get("stages", {}).items(), key=lambda item: [*_FAILED].index(item[0])):
                yield _finding(placed, stage, result, chunk["log"])
    except Refused as refusal:
        yield Finding("", Level.PROBLEM, f"its trial cannot begin: {refusal}", "see to that, and run doctor again")
    if not has_room and not placed.settings.declared:
        message = f"it was not started, since no such GPU has {TRIAL_MIB} MiB free of replicas, jobs and Slurm"
        yield Finding("", Level.WARNING, message, f"run this again after `llmgw node drain {session.name}`")


def _launch(placed: Placed, starts: bool) -> TrialLaunch:
    """If the engine is not to start, the trial runs only the checks that need no GPU."""
    engine, profile = engine_named(placed.profile.engine), placed.profile
    gpus = tuple(gpu.index for gpu in placed.gpus)
    about = {"model": MODEL, "profile": profile.name, "source": profile.source, "share_mib": profile.share_mib}
    step = Start(id=1, node=placed.node.name, reason="", replica=_identity(placed), gpus=gpus, **about)  # type: ignore[arg-type]
    launch = launches.launch(step, placed)
    checks = engine.trial_checks(placed) if placed.settings.is_installed else {}
    if not starts:
        checks.pop("gpu", None)
        launch["cards"], launch["command"]["env"]["CUDA_VISIBLE_DEVICES"] = [], ""
    exchanges = engine.trial_exchanges(MODEL) if starts else []
    trial: Trial = {"checks": checks, "exchanges": exchanges, "install": placed.settings.declared}
    return {**launch, "address": None, "trial": trial, "downloads": downloads(placed.node, placed.env, THIS_COMMAND)}


def _finding(placed: Placed, stage: str, result: StageFailed | StagePassed, log: str) -> Finding:
    if "error" in result:
        cause, fix = diagnose(placed, result["error"], result["lines"], result["kind"])
        if stage == "model" and result["kind"] == ErrorKind.WEIGHTS:
            # A site that keeps its weights on the nodes need not reach the hub.
            return Finding("", Level.WARNING, f"it was not started, since {TINY_MODEL} is out of reach: {cause}", fix)
        return Finding("", Level.PROBLEM, f"{_FAILED[stage]}: {cause}", f"{fix} (its log on the node: {log})")
    given, held = {gpu.uuid for gpu in placed.gpus}, result["held"]
    if strays := sorted(set(held) - given):
        message = f"it was given {', '.join(given) or 'no GPU'}, and uses {', '.join(strays)}"
        return Finding("", Level.PROBLEM, message, "let its command keep CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER")
    return Finding("", Level.OK, _PASSED[stage] + (f", with {sum(held.values())} MiB on its GPU" if held else ""))
