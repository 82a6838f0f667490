"""Describes a profile's launch, for `llmgw render`. Nothing is downloaded, installed or started."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmgw.control import launch as launches
from llmgw.engines import ENGINES, engine_named
from llmgw.model.desired import Desired, Model, Node, NodeState, Profile
from llmgw.model.gpus import class_gib
from llmgw.model.snapshot import SeenGpu, SeenNode, Snapshot
from llmgw.model.source import names_gguf
from llmgw.model.steps.replicas import Start
from llmgw.planner.jobs.adapters import adapter_sets
from llmgw.planner.jobs.runs import run_states
from llmgw.planner.plan import plan
from llmgw.planner.predict import predict
from llmgw.planner.state.drivers import lack, too_old, usable_gpus
from llmgw.protocol.containers import APPTAINER
from llmgw.protocol.launch import Arg, ReplicaLaunch

_OWN = {"http": "port", "dist": "rendezvous port", "rpc": "RPC port", "key": "API key that the node makes"}
_Place = tuple[SeenNode, list[SeenGpu], list[str]]  # with notes


@dataclass
class Preview:
    """One node's part of a replica. Text in angle brackets is what the node works out as it starts the part."""

    profile: str
    engine: str
    node: str
    rank: int
    gpus: list[str]
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # where the controller reads each secret from
    files: dict[str, str] = field(default_factory=dict)  # in the folder that it runs in, with their content
    links: dict[str, str] = field(default_factory=dict)
    installs: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    container: dict[str, str] | None = None  # its `runtime` and its `image`


def previews(desired: Desired, snapshot: Snapshot, model: Model) -> Iterator[Preview]:
    runs = run_states(desired.jobs, snapshot)
    serving = adapter_sets([model], runs, snapshot.cluster_state.served).get(model.name)
    planned = predict(desired, snapshot, plan(desired, snapshot))
    for profile in model.profiles:
        engine = engine_named(profile.engine)
        adapters: dict[str, Any] = {"adapters": serving.available} if serving and engine.serves_adapters else {}
        adapters |= {"lora_rank": serving.rank} if serving and engine.hot_loads else {}
        for rank, (seen, gpus, notes) in enumerate(_places(desired.nodes, planned, model, profile)):
            indexes = tuple(gpu.index for gpu in gpus)
            about: dict[str, Any] = {"model": model.name, "profile": profile.name, "rank": rank, "parts": profile.nodes}
            step = Start(id=1, node=seen.name, reason="", replica="", gpus=indexes, source=None, **about, **adapters)
            launch = launches.launch(step, launches.placed(desired, replace(snapshot, nodes=(seen,)), step))
            preview = Preview(profile.name, profile.engine, seen.name, rank, [f"{c.index} ({c.name})" for c in gpus])
            preview.notes = [*notes, *map(str, profile.conflicts)]
            yield _Describer(preview, seen).describe(launch)


def _places(declared: Sequence[Node], snapshot: Snapshot, model: Model, profile: Profile) -> list[_Place]:
    """For each part: where it runs, or else where it could if the fleet were empty, or else on made-up GPUs."""
    declared = [node for node in declared if profile.engine in node.engines or profile.engine in ENGINES]
    nodes = [node for node in declared if node.matches(model.node_selector)] or declared
    known = [(node, snapshot.node_named.get(node.name) or SeenNode(node.name, reachable=False)) for node in nodes]
    known.sort(key=lambda pair: (not pair[1].reachable, pair[0].state is not NodeState.READY))
    width = profile.gpus_per_node if profile.need else 0
    running: dict[int, _Place] = {}
    possible: list[_Place] = []
    lacks = {node.name: missing for node, seen in known if (missing := lack(profile, node, seen))}
    known = [pair for pair in known if pair[0].name not in lacks] or known
    for node, seen in known:
        if node.name in lacks:
            continue
        usable = usable_gpus(profile, node, seen)
        own = [r for r in seen.replicas if r.live and r.model == model.name and model.profile(r.profile) is profile]
        held = [gpu for gpu in usable if own and gpu.index in own[0].gpus]
        alike = ([gpu for gpu in usable if gpu.name == first.name] for first in usable)
        if own and len(held) == width and own[0].rank not in running:
            running[own[0].rank] = seen, held, _unreachable_note(seen)
        elif (gpus := next((group for group in alike if len(group) >= width), None)) or not width:
            possible.append((seen, (gpus or [])[:width], _unreachable_note(seen)))
    places = [*(running[rank] for rank in sorted(running)), *possible]
    if len(places) >= profile.nodes:
        return places[: profile.nodes]
    checks = (too_old(profile, node, seen.cuda, gpu) for node, seen in known for gpu in seen.gpus if profile.need)
    reasons = [str(reason) for reason in checks if reason] + [f"{name} has {why}" for name, why in lacks.items()]
    reasons += [note for _, seen in known for note in _unreachable_note(seen)]
    notes = ["no known node can run it, so this is an example; `llmgw plan` says why", *reasons[:1]]
    examples = [_example(known[rank % len(known)][0], profile) for rank in range(profile.nodes)]
    return [(seen, list(seen.gpus), notes) for seen in examples]


def _unreachable_note(seen: SeenNode) -> list[str]:
    return [] if seen.reachable else [f"{seen.name} is unreachable: {seen.error or 'the snapshot does not have it'}"]


def _example(node: Node, profile: Profile) -> SeenNode:
    if not (need := profile.need):
        return SeenNode(node.name)
    gib = class_gib(need.gpu_class) if need.gpu_class else need.min_memory_gb or 80
    mib = max(int(gib * 1024), profile.share_mib or 0, 1024)
    name, capability = (
        f"an example {need.gpu_class or f'of {mib // 1024} GiB'}",
        str(need.min_compute_capability or 9.0),
    )
    gpus = (SeenGpu(at, f"<UUID of GPU {at}>", name, mib, 0, capability) for at in range(profile.gpus_per_node))
    return SeenNode(node.name, gpus=tuple(gpus))


class _Describer:
    """The counterpart of the agent's `Context.resolve`: it names each dependency instead of fetching it."""

    def __init__(self, preview: Preview, seen: SeenNode) -> None:
        self._preview, self._seen = preview, seen

    def describe(self, launch: ReplicaLaunch) -> Preview:
        preview, command = self._preview, launch["command"]
        preview.command = [text for arg in command["argv"] for text in self._arguments(arg)]
        if container := launch.get("container"):
            preview.container = {"runtime": container["runtime"], "image": container["image"]}
            preview.command[:0] = ["<the image's entrypoint>"] * container["entrypoint"]
        preview.env = {**(container or launch)["env"]} | {name: self._text(arg) for name, arg in command["env"].items()}
        for name, secret in launch["secrets"].items():
            preview.secrets[name] = f"${secret['env']}" if "env" in secret else f"the file {secret['file']}"
        for adapter in launch["loading"].values():
            self._text(adapter["files"])
        return preview

    def _arguments(self, arg: Arg) -> list[str]:
        match arg:
            case {"need": "option", "flag": flag, "value": {"need": what}}:
                self._preview.notes.append(f"it also gets {flag}, if the weights come with a {what}")
                return []
        return [self._text(arg)]

    def _text(self, arg: Arg) -> str:
        if isinstance(arg, str):
            return arg
        return "".join(map(self._text, arg)) if isinstance(arg, list) else self._dependency(arg)

    def _dependency(self, spec: dict[str, Any]) -> str:
        preview, text = self._preview, self._text
        match spec:
            case {"need": "own" | "head" as whose, "name": name}:
                return f"<the head's {_OWN.get(name, name)}>" if whose == "head" else f"<{_OWN.get(name, name)}>"
            case {"need": "ip", "host": host}:
                return text(host)
            case {"need": "loopback"}:
                return "<127.0.0.1, or 0.0.0.0 behind a published port>"
            case {"need": "variable", "name": name}:
                return f"<the node's {name}>"
            case {"need": "expand" | "path" | "within", "path": path}:
                return text(path)
            case {"need": "hub", "source": source}:
                return f"<{source}>"
            case {"need": "gpu_numbers", "uuids": uuids}:
                numbers = {gpu.uuid: gpu.index for gpu in self._seen.gpus}
                sees_all = not preview.container or preview.container["runtime"] == APPTAINER
                return ",".join(str(numbers[uuid] if sees_all else at) for at, uuid in enumerate(uuids))
            case {"need": "conda" | "python", "title": title}:
                files = [f"-r {text(file)}" for file in spec.get("requirements", ())]
                preview.installs[title] = [*spec["specs"], *spec.get("packages", ()), *files]
                preview.installs[title] += [*spec.get("constraints", ()), *map(text, spec.get("plugins", {}).values())]
                return f"<{title}>"
            case {"need": "git", "url": url, "revision": revision}:
                return f"<{url}@{revision}>"
            case {"need": "kernels"}:
                return "<kernel cache>"
            case {"need": "scratch"}:
                preview.files |= spec.get("files", {})
                preview.links |= {name: text(target) for name, target in spec.get("links", {}).items()}
                preview.links |= dict.fromkeys(spec.get("data", ()), "<from the config repository>")
                return "<its folder>"
            case {"need": "link", "name": name, "target": target}:
                preview.links[name] = text(target)
                return str(name)
            case {"need": "gguf", "weights": source} | {"need": "lora_gguf", "adapter": source}:
                named, python = text(source), spec["python"]
                if not (is_gguf := names_gguf(named.strip("<>"))):
                    text(python)  # it is installed, with `packages`, for the conversion
                return named if is_gguf else f"<{named.strip('<>')} as GGUF>"
            case {"need": "embedding_batch", "tokens": tokens, "least": least}:
                note = "the batch is smaller if the model's own context is, or if it pools by its last token"
                preview.notes += [note] * (note not in preview.notes)
                return str(max(tokens, least)) if tokens else "<the model's context>"
            case {"need": "lora_rank"}:
                return "<the largest adapter's rank>"
            case _:
                return f"<{spec.get('item', spec['need'])}>"
