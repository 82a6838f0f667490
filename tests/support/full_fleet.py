"""A mixed fleet, and a catalog that is known to fit it because it was laid out on the fleet's own GPUs."""

import random
from collections import Counter
from dataclasses import replace

from tests.support.offline import A100, H100, L40S, RTX3090, RTX6000, T4, Site, seen_node

MACHINES = [[T4] * 4, [RTX6000] * 2, [RTX3090] * 2, [L40S] * 4, [A100] * 8, [H100] * 8]
REPLICAS_PER_MODEL = 5


def _replicas_that_fill(rng, gpus):
    """As (capability, GB, GPUs, VRAM limit), each asking for no more than it was given."""
    _, mib, capability = gpus[0]
    left = len(gpus)
    while left:
        asks = rng.choice([level for level in (7.5, 8.0, 8.9, 9.0) if level <= float(capability)])
        width = min(left, rng.choice([1, 1, 1, 1, 2, 2, 4]))
        left -= width
        if width > 1 or rng.random() < 0.4:
            yield asks, rng.choice([gb for gb in (12, 24, 40, 80) if mib / 4 < gb * 1000 <= mib]), width, None
        else:
            room = mib // 2000
            for _ in range(rng.randint(1, 3)):
                units = rng.randint(1, room - 1) if room > 1 else 0
                room -= units
                yield from [(asks, None, 1, 2000 * units)] if units else []
            yield asks, None, 1, 2000 * room


def full_fleet(root, size, seed=0):
    rng, site = random.Random(seed), Site(root)
    machines = {f"n{number:05}": rng.choice(MACHINES) for number in range(size)}
    site.cluster["nodes"] = [{"name": name} for name in machines]
    site.snapshot = replace(site.snapshot, nodes=tuple(seen_node(name, *gpus) for name, gpus in machines.items()))
    for (asks, gb, width, limit), number in Counter(
        t for gpus in machines.values() for t in _replicas_that_fill(rng, gpus)
    ).items():
        need = {"min_compute_capability": asks} | ({"min_memory_gb": gb} if gb else {})
        for first in range(0, number, REPLICAS_PER_MODEL):
            replicas = min(REPLICAS_PER_MODEL, number - first)
            site.model(f"m{rng.getrandbits(40):010x}", replicas, gpu=need, gpus_per_node=width, gpu_memory_mib=limit)
    return site


def wanted(site):
    return sum(model["replicas"] for model in site.models.values())


def settled_with_priorities(root, size):
    site, rng = full_fleet(root, size), random.Random(0)
    site.apply()
    for model in site.models.values():
        model["priority"] = rng.randrange(100)
    return site


def outranked(site):
    """Adds a third more models, above all the others."""
    for name in sorted(site.models)[::3]:
        site.models[f"x{name}"] = {**site.models[name], "name": f"x{name}", "priority": 1000}
    return site
