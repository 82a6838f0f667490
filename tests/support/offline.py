"""A config and a snapshot, planned in this process."""

import json
from dataclasses import replace

from llmgw.cli.main import main
from llmgw.config.load import load
from llmgw.model.codec import encode, read_time
from llmgw.model.plan import Plan
from llmgw.model.snapshot import SeenGpu, SeenNode, Snapshot, State
from llmgw.planner.plan import plan
from llmgw.planner.predict import predict
from tests.support.config import Config

NOON = read_time("2026-06-01T12:00:00Z")
T4 = ("Tesla T4", 15360, "7.5")
V100 = ("Tesla V100-SXM2-32GB", 32768, "7.0")
RTX6000 = ("Quadro RTX 6000", 24576, "7.5")
RTX3090 = ("NVIDIA GeForce RTX 3090", 24576, "8.6")
L40S = ("NVIDIA L40S", 46068, "8.9")
A100 = ("NVIDIA A100-SXM4-80GB", 81920, "8.0")
H100 = ("NVIDIA H100 80GB HBM3", 81559, "9.0")


def seen_node(name, *kinds, **fields):
    gpus = tuple(
        SeenGpu(at, f"GPU-{name}-{at}", title, mib, 0, capability) for at, (title, mib, capability) in enumerate(kinds)
    )
    return SeenNode(name, last_seen=NOON, cpus=32, memory_mib=256000, gpus=gpus, **fields)


class Steps:
    """Questions to ask of a plan."""

    def __init__(self, made):
        self.made, self.steps, self.waiting, self.warnings = made, made.steps, made.waiting, made.warnings

    def all(self, action, **match):
        return [s for s in self.steps if s.action == action and all(getattr(s, k) == v for k, v in match.items())]

    def one(self, action, **match):
        [step] = self.all(action, **match)
        return step

    @property
    def waits(self):
        return [(wait.kind, wait.name, wait.code, wait.reason, wait.until) for wait in self.waiting]

    def wait(self, name, code):
        return next((wait for wait in self.waiting if (wait.name, wait.code) == (name, code)), None)

    def ancestors(self, step):
        return {earlier for id in step.after for earlier in (id, *self.ancestors(self.steps[id - 1]))}

    def orders(self, first, then):
        return first.id in self.ancestors(then)


class Site(Config):
    def __init__(self, root):
        super().__init__(root)
        self.snapshot = Snapshot(taken_at=NOON)

    def node(self, name, *kinds, seen=None, **settings):
        self.cluster["nodes"].append({"name": name, **settings})
        self.snapshot = replace(self.snapshot, nodes=(*self.snapshot.nodes, seen_node(name, *kinds, **seen or {})))
        return self

    def model(self, name, replicas=1, priority=0, selector=None, profiles=None, **profile):
        usual = {"name": "p", "engine": "vllm"} | ({} if "gpu_class" in (profiles or [profile])[0] else {"gpu": {}})
        profiles = [
            {key: value for key, value in (usual | p).items() if value is not None} for p in profiles or [profile]
        ]
        self.models[name] = {"name": name, "source": f"/models/{name}", "replicas": replicas, "priority": priority}
        self.models[name] |= {"profiles": profiles, "node_selector": selector or {}}
        return self

    def desired(self):
        return load(self.write())

    def plan(self):
        return Steps(plan(self.desired(), self.snapshot))

    def apply(self):
        """Plans, and moves on to the predicted snapshot."""
        desired = self.desired()
        made = plan(desired, self.snapshot)
        self.snapshot = predict(desired, self.snapshot, made)
        return Steps(made)

    def follow(self, steps):
        """Moves on as if only these steps had been taken."""
        self.snapshot = predict(self.desired(), self.snapshot, Plan(steps=tuple(steps)))

    def wait(self, seconds):
        self.snapshot = replace(self.snapshot, taken_at=self.snapshot.taken_at + seconds)

    def see(self, name, **fields):
        nodes = tuple(replace(node, **fields) if node.name == name else node for node in self.snapshot.nodes)
        self.snapshot = replace(self.snapshot, nodes=nodes)

    def see_gpu(self, name, index, **fields):
        gpus = self.snapshot.node_named[name].gpus
        self.see(name, gpus=tuple(replace(gpu, **fields) if gpu.index == index else gpu for gpu in gpus))

    def see_replica(self, id, node=None, **fields):
        for seen in self.snapshot.nodes:
            if node in (None, seen.name):
                self.see(seen.name, replicas=tuple(replace(r, **fields) if r.id == id else r for r in seen.replicas))

    def fail(self, id, node=None, **fields):
        self.see_replica(id, node, state=State.FAILED, since=self.snapshot.taken_at, message="it exited", **fields)

    def disconnect(self, name):
        self.see(name, reachable=False, silent_since=self.snapshot.taken_at)

    def replicas(self, state="ready"):
        return [(node.name, r) for node in self.snapshot.nodes for r in node.replicas if r.state == state]

    def cli(self, *args):
        """The command's exit code; its output is capsys's."""
        (self.root / "seen.json").write_text(json.dumps(encode(self.snapshot)))
        observed = ["--observed", str(self.root / "seen.json")] if args[0] in ("plan", "render") else []
        return main([*map(str, args), *observed, "-C", str(self.write())])
