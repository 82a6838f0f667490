"""The whole `plan` command on large fleets, beside OpenTofu: `python -m benchmarks.planning [OTHER...]`.

OTHER is the `llmgw` program of another installation, such as an earlier release, which is timed in the same turns.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.measure import LLMGW, conda_program, in_turns, once
from llmgw.model.codec import encode
from tests.support.full_fleet import full_fleet, outranked, settled_with_priorities, wanted

RESOURCES = 'resource "terraform_data" "replica" {\n  count = 5000\n  input = "replica-${count.index}"\n}\n'
ROUNDS = 7


def plan_arguments(site):
    site.root.mkdir(exist_ok=True)
    (site.root / "seen.json").write_text(json.dumps(encode(site.snapshot)))
    return ["plan", "-C", site.write(), "--observed", site.root / "seen.json"]


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(root, *others):
    tofu = conda_program("opentofu", "tofu")
    (root / "main.tf").write_text(RESOURCES)
    subprocess.run([tofu, "init"], cwd=root, check=True, stdout=subprocess.DEVNULL)
    sites = {
        name: full_fleet(root / name, 10_000 if name == "ten times" else 1000)
        for name in ("empty", "converged", "nothing fits", "ten times")
    }
    placed = len(sites["converged"].apply().steps)
    for node in sites["nothing fits"].cluster["nodes"]:
        node["gpus"] = {"reserve_mib": 100_000}
    for name, size in ("preempting", 1000), ("preempting twice", 2000):
        sites[name] = outranked(settled_with_priorities(root / name, size))
    commands = {"tofu": [tofu, "plan"]}
    for name, site in sites.items():
        arguments = plan_arguments(site)
        commands[name] = [*LLMGW, *arguments]
        if name in ("empty", "converged"):
            commands |= {
                f"{name}, other {at}": [Path(other).absolute(), *arguments] for at, other in enumerate(others, 1)
            }
    cpu_seconds = defaultdict(list)

    def run(name):
        before = children_cpu_seconds()
        result = once(commands[name], root)
        cpu_seconds[name].append(children_cpu_seconds() - before)
        return result

    results = in_turns({name: partial(run, name) for name in commands}, ROUNDS)
    cpu = {name: statistics.median(found[1:]) for name, found in cpu_seconds.items()}
    print(f"1,000 nodes: {placed} of {wanted(sites['empty'])} replicas placed, of {len(sites['empty'].models)} models")
    for name, (seconds, megabytes) in results.items():
        elapsed = f"{seconds:5.2f} s ({seconds / results['empty'][0]:5.2f} times empty)"
        print(
            f"{name:18} {elapsed}  {cpu[name]:5.2f} CPU s ({cpu[name] / cpu['empty']:5.2f} times)  {megabytes:4.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
