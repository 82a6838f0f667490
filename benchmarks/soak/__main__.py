"""Steady load under random faults, as root: `python -m benchmarks.soak [MINUTES [SEED [FAULT...]]]`."""

import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.soak.faults import KINDS, Faults
from benchmarks.soak.load import Load
from benchmarks.soak.site import CONTROLLERS, GATEWAYS, KEY, NODES, Site
from tests.support.tools import descendants

GROWTH = 1.1  # the most that anything may grow from the run's second quarter to its last


def was_on_something_killed(failure, kills):
    """The gateway's error names the replica and its node. A request that had reached no replica has no excuse."""
    named = re.search(r"(\w[\w-]*) on ([\w-]+)(?: broke off|:)", failure.error)
    places = {failure.gateway, *(named.groups() if named else ())}
    return any(name in places and failure.began <= last and first <= failure.ended for name, first, last in kills)


def measure(site, samples):
    for name in CONTROLLERS[0], GATEWAYS[0]:
        for what, value in zip(("MB", "threads", "descriptors"), site.usage(name), strict=True):
            samples[f"{name}, {what}"].append(value)
    samples["the nodes, processes"].append(sum(len(descendants(site.hosts[name][0].process.pid)) for name in NODES))


def soak(site, load, minutes, rng, kinds):
    faults, samples, counts, due = Faults(site, rng), defaultdict(list), Counter(), []
    began = time.monotonic()
    while time.monotonic() < began + 60 * minutes:
        due = due or rng.sample(kinds, len(kinds))
        kind, since, failed = due.pop(), time.monotonic(), len(load.failures)
        print(f"{since - began:5.0f} s  {kind}", end="", flush=True)
        getattr(faults, kind)()
        site.recover()
        counts[kind] += 1
        measure(site, samples)
        print(f": over after {time.monotonic() - since:.0f} s, {len(load.failures) - failed} failed", flush=True)
        lost = [failure for failure in load.failures[failed:] if not was_on_something_killed(failure, faults.kills)]
        for failure in lost[:3]:
            print(f"  not on anything killed: {failure}", flush=True)
    return faults.kills, samples, counts


def report(load, kills, samples, counts):
    """Says whether the run passed."""
    lost = [failure for failure in load.failures if not was_on_something_killed(failure, kills)]
    print(f"{counts.total()} faults of {len(counts)} kinds")
    print(f"{load.served} streams served, the slowest in {load.slowest:.0f} s")
    print(f"{len(load.failures) - len(lost)} failed on something killed, and {len(lost)} others")
    flat = True
    for name, values in samples.items():
        quarter = max(1, len(values) // 4)
        early, late = statistics.median(values[quarter : 2 * quarter] or values), statistics.median(values[-quarter:])
        flat &= late <= GROWTH * early
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last ({late / early:.2f})")
    return flat and not lost


def main(minutes=30, seed=0, *kinds):
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are in {root}")
    os.environ["LLMGW_STATE_DIR"] = str(root / "state")
    with Site(root) as site:
        site.start()
        with Load({name: site.url(name) for name in GATEWAYS}, KEY) as load:
            results = soak(site, load, float(minutes), random.Random(int(seed)), list(kinds) or KINDS)
        for process in site.logs:
            process.events("")  # fails on a traceback
    return not report(load, *results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
