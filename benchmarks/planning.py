"""The whole `plan` command on large fleets, beside OpenTofu: `python -m benchmarks.planning`."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import LLMGW, conda_program, in_turns, once
from llmgw.model.codec import encode
from tests.support.full_fleet import full_fleet, wanted

RESOURCES = 'resource "terraform_data" "replica" {\n  count = 5000\n  input = "replica-${count.index}"\n}\n'


def planning(site):
    (site.root / "seen.json").write_text(json.dumps(encode(site.snapshot)))
    command = [*LLMGW, "plan", "-C", site.write(), "--observed", site.root / "seen.json"]
    return partial(once, command)


def main(root):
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
    for site in sites.values():
        site.root.mkdir(exist_ok=True)
    results = in_turns(
        {"tofu": partial(once, [tofu, "plan"], root)} | {name: planning(site) for name, site in sites.items()}, 3
    )
    print(f"1,000 nodes: {placed} of {wanted(sites['empty'])} replicas placed, of {len(sites['empty'].models)} models")
    for name, (seconds, megabytes) in results.items():
        print(f"{name:13} {seconds:5.2f} s {megabytes:5.0f} MB  {seconds / results['empty'][0]:5.2f} times empty")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
