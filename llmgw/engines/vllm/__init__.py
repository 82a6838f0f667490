"""vLLM. `Vllm.recipe` builds its command line (`vllm serve ...`) and environment.

`sizing` computes the GPU memory fraction (--gpu-memory-utilization) and the VRAM estimate. `install` describes the
environment that llmgw installs for each version. `limits` finds settings that the weights rule out.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import ClassVar

from llmgw.engines import memory, trial
from llmgw.engines.api import ANTHROPIC_ROUTES, AUDIO_ROUTES, CHAT, OPENAI
from llmgw.engines.arguments import ProfileProblem, has_flag, value_of
from llmgw.engines.base import Engine, Placed, Recipe, adapter_files, dependency, weights
from llmgw.engines.cuda import Requirement
from llmgw.engines.vllm import install, limits, sizing
from llmgw.model.desired import Conflict, Node, Profile
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.lock import Pin
from llmgw.model.secret import Env
from llmgw.model.training import Adapter
from llmgw.protocol.downloads import MISTRAL, WEIGHTS
from llmgw.protocol.launch import AdapterCalls, Arg, EngineApi, Exchange

_FIRST_WITH_UUIDS = [0, 33]  # as far as has been checked; 0.19.1 takes only GPU indexes
_RANKS = [16, 32, 64, 128, 256, 320, 512]  # what --max-lora-rank takes, from its default up
_ADAPTERS_AT_ONCE = 4
_SPLIT = "use tp, gpus_per_node and nodes"
_DATA_PARALLEL = {
    "rank": "n",
    "start-rank": "r",
    "size-local": "l",
    "address": "a",
    "rpc-port": "p",
    "backend": "b",
    "hybrid-lb": "h",
    "external-lb": "e",
    "multi-port-external-lb": "m",
}
_OWN_FLAGS = {
    **dict.fromkeys(["--host", "--port", "--uds", "--grpc"], "it listens for HTTP on a loopback port"),
    **dict.fromkeys(["--api-key", "--ssl-keyfile"], "API keys and TLS are set on the gateway"),
    **dict.fromkeys(
        ["--gpu-memory-utilization", "--device-memory-utilization", "--kv-cache-memory-bytes"], "use gpu_memory_mib"
    ),
    **dict.fromkeys(["--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--device-ids"], _SPLIT),
    **dict.fromkeys(["--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--master-port", "--headless"], _SPLIT),
    "--model": "use source",
    **dict.fromkeys(["--max-lora-rank", "--lora-modules"], "use the model's adapters"),
    "--served-model-name": "use the model's name and aliases",
}
_POOLING_ROUTES = ("/score", "/v1/score", "/rerank", "/v2/rerank", "/pooling", "/classify")
_OWN_ROUTES = (f"{CHAT}/batch", "/generative_scoring", "/tokenize", "/detokenize")
# Each version of an adapter has its own name, so that the next is loaded before the last is unloaded.
_ADAPTER_MODEL = "{model}:{id}"


class Vllm(Engine):
    name = "vllm"
    program: ClassVar[str] = "vllm"
    api: ClassVar[EngineApi] = {
        "routes": (*OPENAI["routes"], *ANTHROPIC_ROUTES, *AUDIO_ROUTES, *_POOLING_ROUTES, *_OWN_ROUTES),
        "workflows": {},
        "adapter_model": _ADAPTER_MODEL,
    }
    default_version = "0.33.0"
    older_version = "0.19.1"
    spans_nodes = True
    hot_loads = True
    installs_for_cpu = False
    abbreviates = True
    own_variables = frozenset({"VLLM_API_KEY"})

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings, version = placed.profile, placed.settings, self.version(placed.settings)
        prefix = self.environment(settings)
        argv: list[Arg] = [[prefix, "/bin/vllm"]] if settings.is_installed else placed.command or [self.program]
        argv += [] if settings.command[-1:] == ("serve",) else ["serve"]
        argv += [weights(profile.source, self.parts(profile, placed.env)), "--served-model-name", placed.model]
        argv += _parallelism_flags(profile)
        if profile.context_length:
            argv += ["--max-model-len", str(profile.context_length)]
        if placed.gpus:
            argv += ["--gpu-memory-utilization", f"{sizing.gpu_memory_utilization(placed):.4f}"]
        argv += sizing.batch_flags(placed)
        env: dict[str, Arg] = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENGINE_READY_TIMEOUT_S": str(ceil(placed.start_timeout)),  # or vLLM gives up after ten minutes
            **placed.key("VLLM_API_KEY"),
            **(install.compiler_env(placed, prefix) if settings.is_installed else {}),
            **(install.cache_env(settings.image) if settings.image else {}),
        }
        rank: Arg = "0"
        if placed.adapters or placed.lora_rank:
            files = [adapter_files(adapter) for adapter in placed.adapters.values()]
            rank = dependency("lora_rank", adapters=files, least=placed.lora_rank, choices=_RANKS)
            argv += _adapter_flags(placed, rank)
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
        if profile.nodes > 1:
            argv += _rendezvous_flags(placed)
            env["VLLM_HOST_IP"] = dependency("ip", host=dependency("own", name="address"))
        else:  # or its workers would talk to each other on ports that the network can reach
            env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        argv += ["--headless"] if placed.rank else ["--host", placed.host, "--port", dependency("own", name="http")]
        env = {name: arg for name, arg in env.items() if name not in placed.env}
        if settings.is_installed:
            env["PATH"] = [prefix, "/bin:", dependency("variable", name="PATH")]
        return Recipe(
            [*argv, *placed.with_files(profile.args)],
            None if placed.rank else "/health",
            env,
            () if placed.rank else ("http", *_rendezvous_ports(profile)),
            keyed=placed.node.direct,
            facts={"lora_rank": rank},
            takes_uuids=settings.is_installed and install.release(version) >= _FIRST_WITH_UUIDS,
            needs_scratch=True,
        )

    def parts(self, profile: Profile, env: Env) -> list[str]:
        return [MISTRAL if value_of(profile, "--load-format") == "mistral" else WEIGHTS]

    def environment(self, settings: EngineSettings) -> Arg:
        return install.environment(self.version(settings), settings.packages)

    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        flags = dict(_OWN_FLAGS)
        if profile.dp > 1 or value_of(profile, "--data-parallel-size", "-dp") != "1":
            flags |= dict.fromkeys(["--data-parallel-size", "-dp"], "use dp")
            for name, letter in _DATA_PARALLEL.items():
                flags |= dict.fromkeys([f"--data-parallel-{name}", f"-dp{letter}"], "use dp, which sets it")
        if value_of(profile, "--prefill-context-parallel-size", "-pcp") != "1":
            flags |= dict.fromkeys(["--prefill-context-parallel-size", "-pcp"], "tp and dp share out all its GPUs")
        if profile.nodes > 1 and value_of(profile, "--distributed-executor-backend") != "mp":
            flags["--distributed-executor-backend"] = "a replica that spans nodes runs on mp"
        if profile.context_length:
            flags["--max-model-len"] = "use context_length"
        if profile.max_concurrent:
            flags["--max-num-seqs"] = "use max_concurrent"
        return flags

    def profile_problems(self, profile: Profile) -> Iterator[ProfileProblem]:
        yield from super().profile_problems(profile)
        gpus = profile.gpus_per_node * profile.nodes
        whole, gpus_per_rank = f"the replica's {gpus} GPUs (gpus_per_node times nodes)", gpus // profile.dp
        if gpus % profile.dp:
            yield "dp", f'"dp" must divide {whole}, and {profile.dp} does not'
        elif gpus_per_rank % profile.gpus_per_node and profile.gpus_per_node % gpus_per_rank:
            fix = "choose a dp that gives each rank whole nodes, or an equal part of one"
            yield "dp", f"each data-parallel rank would have {gpus_per_rank} GPUs, which splits a node unevenly; {fix}"
        elif gpus_per_rank % profile.tp:
            times = ' times "dp"' if profile.dp > 1 else ""
            yield "tp", f'"tp"{times} must divide {whole}, and {profile.tp * profile.dp} does not'

    def adapter_calls(self, model: str, adapters: Mapping[str, Adapter]) -> dict[str, AdapterCalls]:
        calls: dict[str, AdapterCalls] = {}
        for name, adapter in adapters.items():
            body = {"lora_name": _ADAPTER_MODEL.format(model=model, id=adapter.id)}
            calls[name] = {
                "id": adapter.id,
                # Relative to the working directory, which differs between the nodes of a replica.
                "files": dependency("link", name=adapter.id, target=adapter_files(adapter)),
                "load": ["/v1/load_lora_adapter", {**body, "lora_path": adapter.id}],
                "unload": ["/v1/unload_lora_adapter", body],
            }
        return calls

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        """Without a flag, vLLM goes by the model's architecture."""
        pools = value_of(profile, "--runner") == "pooling" or value_of(profile, "--convert") in ("embed", "classify")
        return ["embedding", "rerank"] if pools else [*super().likely_kinds(profile, env), "transcription"]

    def requirement(self, version: str) -> Requirement:
        return install.requirement(version)

    def estimate(self, profile: Profile, pin: Pin) -> memory.Estimate:
        return sizing.estimate(profile, pin)

    def conflicts(self, profile: Profile, pin: Pin, nodes: Sequence[Node]) -> Iterator[Conflict]:
        return limits.conflicts(profile, pin, nodes)

    def oldest_gpu(self, profile: Profile) -> tuple[float, str] | None:
        return limits.oldest_gpu(profile)

    def trial_profile(self, profile: Profile) -> Profile:
        """On a GPU vLLM compiles the model as any other start would, which proves Triton and the C compiler."""
        args = () if profile.need else ("--enforce-eager",)
        return trial.tiny_profile(profile, context_length=512, max_concurrent=4, args=args)

    def trial_checks(self, placed: Placed) -> dict[str, list[Arg]]:
        python: Arg = [self.environment(placed.settings), "/bin/python"]
        checks = trial.torch_checks(python, placed, ["vllm.entrypoints.cli.serve", "av", "soundfile"])
        capability = placed.gpus[0].compute_capability if placed.gpus else None
        if capability and float(capability) >= 8:  # vLLM does not use FlashInfer on older GPUs
            checks["kernels"] = trial.selftest(python, "kernels", capability)
        return checks

    def trial_exchanges(self, model: str) -> list[Exchange]:
        return trial.chat_exchanges(model)


def _parallelism_flags(profile: Profile) -> list[str]:
    flags = ["--tensor-parallel-size", str(profile.tp)]
    if sizing.stages(profile) > 1:
        flags += ["--pipeline-parallel-size", str(sizing.stages(profile))]
    return flags + (["--data-parallel-size", str(profile.dp)] if profile.dp > 1 else [])


def _adapter_flags(placed: Placed, rank: Arg) -> list[Arg]:
    flags: list[Arg] = ["--enable-lora", "--max-lora-rank", rank]
    if not has_flag(placed.profile, "--max-loras"):  # with one, requests for different adapters would take turns
        flags += ["--max-loras", str(min(len(placed.adapters) + 1, _ADAPTERS_AT_ONCE))]
    # vLLM would start an API server for each rank, and then load no adapters.
    if placed.profile.dp > 1 and not placed.rank:
        flags += ["--api-server-count", "1"]
    return flags


def _rendezvous_ports(profile: Profile) -> tuple[str, ...]:
    return () if profile.nodes == 1 else ("dist", "rpc") if profile.dp > 1 else ("dist",)


def _rendezvous_flags(placed: Placed) -> list[Arg]:
    def head_value(name: str) -> Arg:
        return dependency("head" if placed.rank else "own", name=name)

    flags: list[Arg] = ["--distributed-executor-backend", "mp"]
    flags += ["--nnodes", str(placed.profile.nodes), "--node-rank", str(placed.rank)]
    flags += ["--master-addr", head_value("address"), "--master-port", head_value("dist")]
    if placed.profile.dp > 1:  # the head binds this address, and ZeroMQ binds no host name
        flags += ["--data-parallel-address", dependency("ip", host=head_value("address"))]
        flags += ["--data-parallel-rpc-port", head_value("rpc")]
    return flags


ENGINE = Vllm()
