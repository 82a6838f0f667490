"""vLLM, from its own wheel, in an environment per version."""

import re
from collections.abc import Iterator, Mapping
from math import ceil, floor
from typing import Any, ClassVar

from llmgw.engines import memory
from llmgw.engines.base import Engine, Objection, Placed, Recipe, Word, adapter_files, argument, need, on_node, weights
from llmgw.model.desired import Profile
from llmgw.model.lock import Pin
from llmgw.model.training import Adapter

WHOLE_CARD_FRACTION = 0.92  # vLLM's own default
WORKING_MIB = 1280  # an allowance for activations and CUDA graphs, besides a twentieth of the weights
_RANKS = [16, 32, 64, 128, 256, 320, 512]  # what --max-lora-rank takes, from its default up
_ADAPTERS_AT_ONCE = 4
_SPLIT = "use tp, gpus_per_node and nodes"


class Vllm(Engine):
    name = "vllm"
    default_version = "0.33.0"
    spans_nodes = True
    hot_loads = True
    installs_for_cpu = False
    own_flags: ClassVar = {
        **dict.fromkeys(["--host", "--port", "--uds", "--grpc"], "it listens for HTTP on a loopback port"),
        **dict.fromkeys(["--api-key", "--ssl-keyfile"], "it is reached through SSH"),
        **dict.fromkeys(
            ["--gpu-memory-utilization", "--device-memory-utilization", "--kv-cache-memory-bytes"], "use gpu_memory_mib"
        ),
        **dict.fromkeys(["--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--device-ids"], _SPLIT),
        **dict.fromkeys(
            ["--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--master-port", "--headless"], _SPLIT
        ),
        "--model": "use source",
        **dict.fromkeys(["--max-lora-rank", "--lora-modules"], "use the model's adapters"),
        "--served-model-name": "use the model's name and aliases",
    }
    context_flags = ("--max-model-len",)
    abbreviates = True
    own_variables = frozenset({"VLLM_API_KEY"})

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings = placed.profile, placed.settings
        rank: Word = "0"
        env: dict[str, Word] = {"VLLM_NO_USAGE_STATS": "1", **placed.key("VLLM_API_KEY")}
        if settings.command:
            argv = [on_node(word) for word in settings.command]
        else:
            prefix = environment(self.version(settings))
            argv = [[prefix, "/bin/vllm"]]
        argv += [] if settings.command[-1:] == ("serve",) else ["serve"]
        argv += [weights(profile.source), "--served-model-name", placed.model]
        argv += ["--tensor-parallel-size", str(profile.tp)]
        if _stages(profile) > 1:
            argv += ["--pipeline-parallel-size", str(_stages(profile))]
        if profile.context_length:
            argv += ["--max-model-len", str(profile.context_length)]
        if placed.cards:
            argv += ["--gpu-memory-utilization", f"{_fraction(placed):.4f}"]
        if any(float(card.compute_capability or 8) < 8 for card in placed.cards) and not argument(profile, "--dtype"):
            argv += ["--dtype", "float16"]  # cards before Ampere have no bfloat16
        if placed.adapters or placed.lora_rank:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
            files = [adapter_files(adapter) for adapter in placed.adapters.values()]
            rank = need("lora_rank", adapters=files, least=placed.lora_rank, choices=_RANKS)
            argv += ["--enable-lora", "--max-lora-rank", rank]
            if not argument(profile, "--max-loras"):  # with one, requests for different adapters would take turns
                argv += ["--max-loras", str(min(len(placed.adapters) + 1, _ADAPTERS_AT_ONCE))]
        if profile.nodes > 1:
            head = {
                name: need("head", name=name) if placed.rank else need("own", name=name) for name in ("address", "dist")
            }
            argv += [
                "--distributed-executor-backend",
                "mp",
                "--nnodes",
                str(profile.nodes),
                "--node-rank",
                str(placed.rank),
            ]
            argv += ["--master-addr", head["address"], "--master-port", head["dist"]]
            env["VLLM_HOST_IP"] = need("ip", host=need("own", name="address"))
        else:  # or its workers would talk to each other on ports that the network can reach
            env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        argv += ["--headless"] if placed.rank else ["--host", placed.host, "--port", need("own", name="http")]
        env = {name: word for name, word in env.items() if name not in placed.env}
        if not settings.command:  # it compiles kernels as it starts, with the gcc and ninja of its environment
            env["PATH"] = [prefix, "/bin:", need("variable", name="PATH")]
        ports = () if placed.rank else ("http", "dist") if profile.nodes > 1 else ("http",)
        return Recipe(
            [*argv, *profile.args],
            None if placed.rank else "/health",
            env,
            ports,
            keyed=placed.node.direct,
            facts={"lora_rank": rank},
        )

    def addressed(self, model: str, adapter: str | None, loaded: Mapping[str, str]) -> dict[str, Any]:
        return {"model": _served_name(model, loaded[adapter]) if adapter else model}

    def loading(self, model: str, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
        calls: dict[str, Any] = {}
        for name, adapter in adapters.items():
            body = {"lora_name": _served_name(model, adapter.id)}
            calls[name] = {
                "id": adapter.id,
                # A path from the folder that it runs in, which is another on each node of a replica.
                "files": need("link", name=adapter.id, target=adapter_files(adapter)),
                "load": ["/v1/load_lora_adapter", {**body, "lora_path": adapter.id}],
                "unload": ["/v1/unload_lora_adapter", body],
            }
        return calls

    def cuda_needed(self, version: str) -> float:
        """Its wheel follows torch's, which moved from CUDA 12 to 13 with the torch of vLLM 0.20."""
        return 13.0 if [int(number) for number in re.findall(r"\d+", version)[:2]] >= [0, 20] else 12.0

    def objections(self, profile: Profile) -> Iterator[Objection]:
        yield from super().objections(profile)
        cards = profile.gpus_per_node * profile.nodes
        if cards % profile.tp:
            yield (
                "tp",
                f'"tp" must divide the replica\'s {cards} cards (gpus_per_node times nodes), and {profile.tp} does not',
            )

    def estimate(self, profile: Profile, pin: Pin) -> memory.Estimate:
        shape = memory.geometry(pin)
        tokens = profile.context_length or shape.context_length
        if not tokens or argument(profile, *self.context_flags):
            raise memory.Unknown("its context is unknown; set context_length")
        number = 4 if argument(profile, "--dtype") in ("float32", "float") else 2
        cached = 1 if (argument(profile, "--kv-cache-dtype") or "").startswith("fp8") else number
        layers = ceil(shape.layers / _stages(profile))
        held = memory.loaded_bytes(pin, number) * layers / shape.layers / profile.tp
        # With more cards than key heads, each card keeps a copy of one.
        cache = tokens * layers * ceil(shape.kv_heads / profile.tp) * shape.kv_width * cached
        overhead = memory.CUDA_CONTEXT_MIB + WORKING_MIB + memory.mib(held / 20)
        return memory.Estimate(memory.mib(held), memory.mib(cache), overhead, tokens)


def _served_name(model: str, id: str) -> str:
    """Each version has its own, so that the next is loaded before the last is unloaded."""
    return f"{model}:{id}"


def environment(version: str) -> Word:
    return need(
        "python", title=f"vLLM {version}", specs=["python 3.12.*", "pip", "gcc 14.*"], packages=[f"vllm=={version}"]
    )


def _stages(profile: Profile) -> int:
    return max(1, profile.gpus_per_node * profile.nodes // profile.tp)


def _fraction(placed: Placed) -> float:
    """vLLM budgets only what it allocates once CUDA is up, so the context comes out of the share first."""
    fractions = []
    for card in placed.cards:
        budget = placed.profile.share_mib or card.memory_mib - card.foreign_mib - placed.node.reserve_mib
        fractions.append(max(budget - memory.CUDA_CONTEXT_MIB, budget / 2) / card.memory_mib)
    return floor(min(*fractions, 1 if placed.profile.share_mib else WHOLE_CARD_FRACTION) * 10_000) / 10_000


ENGINE = Vllm()
