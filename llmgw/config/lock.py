"""Reads llmgw.lock, and lays its pins and estimates over profiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmgw.config.entry import Entry
from llmgw.config.files import Files
from llmgw.config.jsonfile import parse_json, refuse
from llmgw.config.problems import ConfigError, Problem
from llmgw.config.schema import faults
from llmgw.engines import engine_named
from llmgw.engines.memory import CUDA_CONTEXT_MIB, Estimate, NoEstimate
from llmgw.model.codec import decode
from llmgw.model.desired import Conflict, Node, Profile
from llmgw.model.gpus import class_gib
from llmgw.model.lock import LOCK_FILE, Lock
from llmgw.model.source import hub_source


def read_lock(files: Files, problems: list[Problem]) -> Lock | None:
    if not files.exists(LOCK_FILE):
        return None
    try:
        file = files.read(LOCK_FILE)
        data = parse_json(file)
        refuse(file, faults("lock", data))
    except ConfigError as error:
        problems += [
            replace(problem, hint=problem.hint or "`llmgw lock --update` writes it anew") for problem in error.problems
        ]
        return None
    return decode(Lock, data)


def locked(profile: Profile, entry: Entry, lock: Lock, nodes: Sequence[Node]) -> Profile:
    engine, pin = engine_named(profile.engine), lock.sources.get(profile.source)
    if profile.image or profile.files:
        files = {name: lock.pin(source) for name, source in profile.files.items()}
        profile = replace(profile, image=profile.image and lock.pin_image(profile.image), files=files)
    if (workflow := profile.workflow) and workflow.files:
        files = {name: lock.pin(source) for name, source in workflow.files.items()}
        profile = replace(profile, workflow=replace(workflow, files=files))
    if not (pin or profile.auto_share or lock.engines or profile.args):
        return profile
    profile = replace(profile, pin=pin, locked_version=lock.engines.get(profile.engine))
    estimate = None
    try:
        if not hub_source(profile.source):
            raise NoEstimate("the size of weights on the nodes is unknown; give a number of MiB")
        if not pin:
            raise NoEstimate(f"{LOCK_FILE} does not have {profile.source}; run `llmgw lock` and commit the file")
        estimate = engine.estimate(profile, pin)
    except NoEstimate as why:
        if profile.auto_share:
            entry.refuse("gpu_memory_mib", f'"auto" cannot be worked out: {why}')
    conflicts = [*(engine.conflicts(profile, pin, nodes) if pin else ()), *_too_heavy(profile, estimate)]
    return replace(
        profile,
        source=lock.pin(profile.source),
        share_mib=estimate.total if estimate and profile.auto_share else profile.share_mib,
        estimate=(estimate.total, str(estimate)) if estimate else None,
        oldest_gpu=engine.oldest_gpu(profile),
        conflicts=tuple(replace(one, where=entry.where(one.key if one.key in entry else "name")) for one in conflicts),
    )


def _too_heavy(profile: Profile, estimate: Estimate | None) -> Iterator[Conflict]:
    """It is not fatal, since `args` can keep a part of the weights in the machine's memory."""
    if not (estimate and profile.need):
        return
    weights = f"the weights alone take {estimate.weights} MiB of each GPU"
    if profile.share_mib and estimate.weights + CUDA_CONTEXT_MIB > profile.share_mib:
        fix = f"raise gpu_memory_mib from {profile.share_mib} to about {estimate.total}, or make it auto"
        yield Conflict("gpu_memory_mib", f"{weights}, and CUDA up to {CUDA_CONTEXT_MIB}; {fix}", fatal=False)
    elif (gpu_class := profile.need.gpu_class) and estimate.weights > class_gib(gpu_class) * 1024:
        fix = "raise gpus_per_node, or choose a larger GPU or quantized weights"
        yield Conflict("gpu_class", f"{weights}, which is more than the class {gpu_class} has; {fix}", fatal=False)
