"""How a model would be started on a node, whatever holds the node's GPUs now."""

from collections.abc import Iterator

from llmgw.engines.base import Placed
from llmgw.model.desired import Model, Node, Policy, Profile
from llmgw.model.snapshot import SeenNode
from llmgw.planner.state.drivers import lack, usable_gpus


def candidates(model: Model, profile: Profile, node: Node, seen: SeenNode, policy: Policy) -> Iterator[Placed]:
    """One for each kind of GPU there that the profile can use. Adapters that jobs train are left out."""
    if not node.matches(model.node_selector) or lack(profile, node, seen):
        return
    usable, image = usable_gpus(profile, node, seen), profile.settings_on(node).image
    groups = {first.name: tuple(gpu for gpu in usable if gpu.name == first.name) for first in usable}.values()
    width = profile.gpus_per_node
    for gpus in [group[:width] for group in groups if len(group) >= width] if profile.need else [()]:
        runtime = image and seen.runtime_for(node, image)
        yield Placed(model.name, profile, node, gpus, policy=policy, cuda=seen.cuda, arch=seen.arch, runtime=runtime)
