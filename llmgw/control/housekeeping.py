"""Asks the nodes to keep their weights and their engines within the budgets."""

from collections.abc import Iterator, Sequence

from llmgw.control.candidates import candidates
from llmgw.control.fleet.session import NodeSession
from llmgw.control.launch import weights_settings
from llmgw.control.trainer_python import TrainerPython
from llmgw.engines import engine_named
from llmgw.model.desired import Desired, Model, Node, Profile
from llmgw.model.images import in_registry
from llmgw.model.snapshot import SeenNode, Snapshot
from llmgw.planner.state.drivers import build
from llmgw.protocol.agent import Agent
from llmgw.protocol.launch import Arg, EnginesNeeded
from llmgw.transport.link import Call

Deletion = Call[Iterator[str]]


def evict_weights(sessions: Sequence[NodeSession]) -> list[Deletion]:
    return [each.link.submit(Agent.evict, weights=weights_settings(each.node)) for each in sessions if each.link]


def uninstall_engines(
    sessions: Sequence[NodeSession], desired: Desired, snapshot: Snapshot, *, deletes: bool = True
) -> list[Deletion]:
    """A node without a budget is told what the catalog needs too, since another cluster there may have one."""
    if not sessions:
        return []
    profiles = {_install(model, profile): (model, profile) for model in desired.models for profile in model.profiles}
    known: dict[object, EnginesNeeded] = {}
    calls = []
    for session in sessions:
        node, seen = session.node, snapshot.node_named.get(session.name)
        # While a GPU is faulty, its engines would seem to be of no use there.
        if session.link and seen and seen.reachable and not (seen.driver_error or any(gpu.error for gpu in seen.gpus)):
            if (kind := _kind(node, seen)) not in known:
                known[kind] = _needed(desired, list(profiles.values()), node, seen)
            budget = int(node.engines_budget_gb * 1e9) if deletes and node.engines_budget_gb is not None else None
            calls.append(session.link.submit(Agent.uninstall, needed=known[kind], budget_bytes=budget))
    return calls


def _install(model: Model, profile: Profile) -> object:
    """The same for profiles that install the same on every node."""
    place = profile.need, profile.gpus_per_node, profile.share_mib, *model.node_selector.items()
    return build(profile), profile.locked_version, profile.workflow and profile.workflow.nodes, place


def _kind(node: Node, seen: SeenNode) -> object:
    gpus = tuple((gpu.name, gpu.memory_mib, node.excludes(gpu.index, gpu.uuid)) for gpu in seen.gpus)
    software = seen.cuda, seen.arch, seen.container_runtimes, node.container_runtime, *node.engines.items()
    return gpus, software, node.reserve_mib, *node.labels.items()


def _needed(desired: Desired, profiles: Sequence[tuple[Model, Profile]], node: Node, seen: SeenNode) -> EnginesNeeded:
    arguments: list[Arg] = [list(TrainerPython(desired, job, node, seen).env().values()) for job in desired.jobs]
    images = {job.image: found.reference for job in desired.jobs if job.image and (found := in_registry(job.image))}
    for model, profile in profiles:
        for placed in candidates(model, profile, node, seen, desired.policy):
            recipe = engine_named(profile.engine).recipe(placed)
            arguments += [*recipe.argv, *recipe.env.values()]
            if placed.settings.image and (image := in_registry(placed.settings.image)):
                images[placed.settings.image] = image.reference
    distinct = {repr(argument): argument for argument in arguments if not isinstance(argument, str) or "/" in argument}
    return {"arguments": list(distinct.values()), "images": images}
