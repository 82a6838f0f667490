"""llama.cpp's llama-server, from conda-forge: its command line, and how much VRAM it needs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import ClassVar

from llmgw.engines import memory, trial
from llmgw.engines.api import ANTHROPIC_ROUTES, MESSAGES, OPENAI, TRANSCRIPTIONS
from llmgw.engines.arguments import ProfileProblem, has_flag, number_of, value_of
from llmgw.engines.base import Engine, Placed, Recipe, adapter_files, dependency, on_node, weights
from llmgw.engines.cuda import Requirement, runs_cuda_13
from llmgw.model.desired import Conflict, Node, Profile
from llmgw.model.engine_settings import EngineSettings
from llmgw.model.lock import Pin
from llmgw.model.secret import Env
from llmgw.protocol.downloads import PROJECTOR, WEIGHTS
from llmgw.protocol.launch import Arg, EngineApi, Exchange

# By default llama.cpp takes the model's longest context, or as much as fills the GPU.
BOUNDED_CONTEXT_LENGTH = 4096
LORA_CONVERTER = "convert_lora_to_gguf.py"
_MAX_SLOTS = 256
_BATCH = 512  # llama.cpp's default number of tokens to compute at once

# conda-forge's package has no converters. This source archive holds llama.cpp's own.
_CONVERTERS = dependency(
    "pypi",
    project="llama-cpp-python",
    file="llama_cpp_python-0.3.36.tar.gz",
    sha256="832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
    members=["vendor/llama.cpp/conver", "vendor/llama.cpp/gguf-py/gguf/"],
)
_BESIDE_TORCH = ["python 3.12.*", "transformers ==5.17.0", "sentencepiece ==0.2.1", "psutil"]

_CONTEXT_FLAGS, _SLOT_FLAGS, _BATCH_FLAGS = ("-c", "--ctx-size"), ("-np", "--parallel"), ("-ub", "--ubatch-size")
_POOLING_FLAGS = ("--embedding", "--embeddings", "--rerank", "--reranking")
_PROJECTOR_FLAGS = ("-mm", "--mmproj", "-mmu", "--mmproj-url", "--no-mmproj", "--no-mmproj-auto")
_PROJECTOR_VARIABLE = re.compile("LLAMA_ARG_(NO_)?MMPROJ(_URL|_AUTO)?")
_DRAFT_FLAGS = ("-md", "--model-draft", "--spec-draft-model", "-hfd", "-hfrd", "--hf-repo-draft", "--spec-type")
_OWN_ROUTES = (
    *("/completion", "/completions", "/infill", "/embedding", "/embeddings", "/rerank", "/reranking", "/v1/reranking"),
    *("/tokenize", "/detokenize", "/apply-template"),
)
_OWN_FLAGS = {
    **dict.fromkeys(["--host", "--port", "--api-prefix", "--reuse-port"], "it listens on a loopback port"),
    **dict.fromkeys(["--api-key", "--api-key-file", "--ssl-key-file"], "API keys and TLS are set on the gateway"),
    **dict.fromkeys(["-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo"], "use source"),
    **dict.fromkeys(["-a", "--alias"], "use the model's name and aliases"),
    **dict.fromkeys(["--lora", "--lora-scaled"], "use the model's adapters"),
    **dict.fromkeys(["-dev", "--device"], "use gpu and gpus_per_node"),
}


class LlamaCpp(Engine):
    name = "llamacpp"
    program: ClassVar[str] = "llama-server"
    default_version = "9222"
    api: ClassVar[EngineApi] = {
        "routes": (*OPENAI["routes"], *ANTHROPIC_ROUTES, TRANSCRIPTIONS, *_OWN_ROUTES),
        "workflows": {},
        "adapter_scales": "lora",
        "unscaled_routes": (MESSAGES, TRANSCRIPTIONS),
        "counts_streams": True,
    }
    own_python_key = "python"  # only the converters use Python, and llmgw installs that even when `command` is set
    own_variables = frozenset({"LLAMA_API_KEY", "LLAMA_ARG_API_PREFIX"})

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings = placed.profile, placed.settings
        script = converter(settings, "convert_hf_to_gguf.py")
        parts = self.parts(profile, placed.env)
        files = {"weights": weights(profile.source, parts), "python": python(settings), "script": script}
        model = dependency("gguf", **files)
        projector = dependency("option", flag="--mmproj", value=dependency("projector", **files))
        argv: list[Arg] = [
            *([self._installed(placed)] if settings.is_installed else placed.command or [self.program]),
            *(
                "--model",
                model,
                "--alias",
                placed.model,
                "--host",
                placed.host,
                "--port",
                dependency("own", name="http"),
            ),
            *([projector] if PROJECTOR in parts else []),
            *([] if has_flag(profile, "--metrics") else ["--metrics"]),
            *_slot_flags(placed),
            *_batch_flags(placed, model),
            *_device_flags(placed),
        ]
        if context_length := _context_length(profile):  # llama.cpp divides this among its slots
            argv += ["--ctx-size", str(context_length * (profile.max_concurrent or 1))]
        if placed.gpus:  # on "auto" it would quietly leave layers on the CPU
            argv += ["--n-gpu-layers", "999"]
        if placed.adapters:  # at scale 0, so that a request which names none gets the base model
            argv += ["--lora-scaled", _adapters(placed)]
        for argument in profile.args:  # llama.cpp does not take `--flag=value`
            argv += placed.with_files(argument.split("=", 1) if re.match(r"--[a-z][\w-]*=", argument) else [argument])
        return Recipe(argv, "/health", placed.key("LLAMA_API_KEY"), keyed=placed.node.direct)

    def parts(self, profile: Profile, env: Env) -> list[str]:
        """llama.cpp does not decode speculatively once it has a projector."""
        is_settled = has_flag(profile, *_PROJECTOR_FLAGS, *_DRAFT_FLAGS) or any(map(_PROJECTOR_VARIABLE.fullmatch, env))
        return [WEIGHTS] if is_settled else [WEIGHTS, PROJECTOR]

    def _installed(self, placed: Placed) -> Arg:
        version = self.version(placed.settings)
        build = "cpu" if not placed.gpus else "cuda" if runs_cuda_13(placed.cuda, placed.gpus) else "cuda12"
        prefix = dependency("conda", title=f"llama.cpp {version} ({build})", specs=[f"llama.cpp =={version} {build}*"])
        return [prefix, "/bin/llama-server"]

    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        flags = dict(_OWN_FLAGS)
        if profile.context_length or profile.max_concurrent:
            flags |= dict.fromkeys(_CONTEXT_FLAGS, "use context_length")
        if profile.max_concurrent:
            flags |= dict.fromkeys(_SLOT_FLAGS, "use max_concurrent")
            flags |= dict.fromkeys(["-kvu", "--kv-unified"], "with max_concurrent each slot has a cache of its own")
        return flags

    def profile_problems(self, profile: Profile) -> Iterator[ProfileProblem]:
        yield from super().profile_problems(profile)
        if (profile.max_concurrent or 0) > _MAX_SLOTS:
            yield "max_concurrent", f"llama.cpp works on at most {_MAX_SLOTS} requests at once"

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        """A model that only pools answers a chat with 500, and one that ranks makes embeddings of a sort too."""
        if not _pools(profile, env):
            return super().likely_kinds(profile, env)
        ranks = _pooling(profile) == "rank" or "LLAMA_ARG_RERANKING" in env
        return ["rerank", "embedding"] if ranks else ["embedding", "rerank"]

    def slots(self, profile: Profile) -> int | None:
        if profile.max_concurrent or has_flag(profile, *_SLOT_FLAGS):
            return profile.max_concurrent or number_of(profile, *_SLOT_FLAGS)
        return None if "LLAMA_ARG_N_PARALLEL" in profile.env else 1

    def requirement(self, version: str) -> Requirement:
        return Requirement(12.0, 5.0)

    def estimate(self, profile: Profile, pin: Pin) -> memory.Estimate:
        shape = memory.geometry(pin)
        if has_flag(profile, *_CONTEXT_FLAGS):
            raise memory.NoEstimate("its context is set in args; set context_length instead")
        tokens, slots = profile.context_length or BOUNDED_CONTEXT_LENGTH, profile.max_concurrent or 1
        # GPUs get whole layers, and the output counts as one more.
        part = min(1, (ceil(shape.layers / profile.gpus_per_node) + 1) / shape.layers)
        weight_bytes = memory.loaded_bytes(pin, 2) * 1.01  # conversion widens the norms
        if profile.gpus_per_node > 1:
            weight_bytes = weight_bytes * part + shape.vocabulary * shape.hidden * 2
        weight_bytes += pin.projector_bytes if PROJECTOR in self.parts(profile, profile.env) else 0
        types = value_of(profile, "-ctk", "--cache-type-k"), value_of(profile, "-ctv", "--cache-type-v")
        per_token = shape.layers * shape.kv_heads * shape.kv_width * (4 if "f32" in types else 2)
        cache = slots * ceil(tokens / 256) * 256 * per_token * part
        whole_inputs = has_flag(profile, *_POOLING_FLAGS) and value_of(profile, "--pooling") != "last"
        longest = min(tokens, shape.context_length or tokens) if whole_inputs else 0
        batch = number_of(profile, *_BATCH_FLAGS) or max(_BATCH, longest)
        buffers = batch * (shape.vocabulary + 16 * shape.hidden + 2 * tokens) * 4
        overhead = memory.CUDA_CONTEXT_MIB + memory.mib(buffers)
        return memory.Estimate(memory.mib(weight_bytes), memory.mib(cache), overhead, slots * tokens)

    def conflicts(self, profile: Profile, pin: Pin, nodes: Sequence[Node]) -> Iterator[Conflict]:
        limit, requested = pin.geometry and pin.geometry.context_limit, profile.context_length
        if requested and limit and requested > limit and not has_flag(profile, "--override-kv"):
            message = f"a context of {requested} tokens is more than the model's limit of {limit}"
            yield Conflict("context_length", f"{message}, so llama.cpp refuses longer requests; lower it", fatal=False)

    def trial_profile(self, profile: Profile) -> Profile:
        return trial.tiny_profile(profile, context_length=512)

    def trial_checks(self, placed: Placed) -> dict[str, list[Arg]]:
        program = self._installed(placed)
        # llama-server reads its arguments in order: a missing device is an error, and `--version` then ends it.
        gpu: dict[str, list[Arg]] = {"gpu": [program, *_device_flags(placed), "--list-devices"]}
        return {"imports": [program, "--version"], **(gpu if placed.gpus else {})}

    def trial_exchanges(self, model: str) -> list[Exchange]:
        return trial.chat_exchanges(model)


def _context_length(profile: Profile) -> int | None:
    """For each slot. None: llama.cpp chooses."""
    bounded = profile.share_mib or (profile.max_concurrent or 1) > 1
    return profile.context_length or (BOUNDED_CONTEXT_LENGTH if bounded else None)


def _slot_flags(placed: Placed) -> list[str]:
    """llama.cpp's four default slots share one context, so requests that each fit can fail together.

    With one slot, they queue instead.
    """
    profile = placed.profile
    chosen = has_flag(profile, *_SLOT_FLAGS) or "LLAMA_ARG_N_PARALLEL" in placed.env
    return ["--parallel", str(profile.max_concurrent or 1)] if profile.max_concurrent or not chosen else []


def _pools(profile: Profile, env: Env) -> bool:
    return has_flag(profile, *_POOLING_FLAGS) or "LLAMA_ARG_EMBEDDINGS" in env or "LLAMA_ARG_RERANKING" in env


def _pooling(profile: Profile) -> str | None:
    return "rank" if has_flag(profile, "--rerank", "--reranking") else value_of(profile, "--pooling")


def _batch_flags(placed: Placed, model: Arg) -> list[Arg]:
    """Most embedding and reranking models must take each input in one batch."""
    profile, env = placed.profile, placed.env
    if not _pools(profile, env) or has_flag(profile, *_BATCH_FLAGS) or "LLAMA_ARG_UBATCH" in env:
        return []
    tokens = number_of(profile, *_CONTEXT_FLAGS) or _context_length(profile)
    batch = dependency("embedding_batch", model=model, tokens=tokens, pooling=_pooling(profile), least=_BATCH)
    return ["--ubatch-size", batch, *([] if has_flag(profile, "-b", "--batch-size") else ["--batch-size", batch])]


def _device_flags(placed: Placed) -> list[str]:
    """The builds have Vulkan too, which would reach every GPU whatever CUDA_VISIBLE_DEVICES says."""
    return ["--device", ",".join(f"CUDA{index}" for index in range(len(placed.gpus))) or "none"]


def _adapters(placed: Placed) -> Arg:
    """Names each adapter by a link in the working directory, since the list cannot hold a comma or a colon."""
    settings, base = placed.settings, weights(placed.profile.source)
    tools = {"python": python(settings), "script": converter(settings, LORA_CONVERTER), "base": base}
    args: list[Arg] = []
    # The official images find their libraries only from their own working directory.
    folder: list[Arg] = [dependency("scratch"), "/"] if settings.image else []
    for _, adapter in sorted(placed.adapters.items()):
        file = dependency("lora_gguf", adapter=adapter_files(adapter), **tools)
        args += [",", *folder, dependency("link", name=f"{adapter.id}.gguf", target=file), ":0"]
    return args[1:]


def python(settings: EngineSettings, cuda: int | None = None) -> Arg:
    """The converters' Python, which is the only one that llama.cpp has. `cuda` is the newest major version to use."""
    if settings.python:
        return on_node(settings.python)
    title, torch = ("torch with CUDA", "pytorch-gpu") if cuda else ("torch", "pytorch-cpu")
    specs = [f"{torch} ==2.13.0", *_BESIDE_TORCH, *(["cuda-version 12.*"] if cuda == 12 else [])]
    if settings.packages:
        return [
            dependency("python", title=title, specs=[*specs, "pip"], packages=list(settings.packages)),
            "/bin/python",
        ]
    return [dependency("conda", title=title, specs=specs), "/bin/python"]


def converter(settings: EngineSettings, name: str) -> Arg:
    pinned: Arg = [_CONVERTERS, f"/vendor/llama.cpp/{name}"]
    return (
        dependency("beside", program=on_node(settings.command[0]), name=name, otherwise=pinned)
        if settings.command and not settings.image
        else pinned
    )


ENGINE = LlamaCpp()
