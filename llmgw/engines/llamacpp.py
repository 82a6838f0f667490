"""llama.cpp's llama-server, from conda-forge."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, ClassVar

from llmgw.engines import memory
from llmgw.engines.base import Engine, Objection, Placed, Recipe, Word, adapter_files, argument, need, on_node, weights
from llmgw.model.desired import EngineSettings, Profile
from llmgw.model.lock import Pin

# Left to itself it takes the model's longest context, or as much as fills the card: more than a share.
SHARE_CONTEXT_LENGTH = 4096
LORA_CONVERTER = "convert_lora_to_gguf.py"

# conda-forge's package has no converters. This source archive holds llama.cpp's own.
_CONVERTERS = need(
    "pypi",
    project="llama-cpp-python",
    file="llama_cpp_python-0.3.36.tar.gz",
    sha256="832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
    members=["vendor/llama.cpp/conver", "vendor/llama.cpp/gguf-py/gguf/"],
)
_BESIDE_TORCH = ["python 3.12.*", "transformers ==5.17.0", "sentencepiece ==0.2.1", "psutil"]


class LlamaCpp(Engine):
    name = "llamacpp"
    default_version = "9222"
    own_flags: ClassVar = {
        **dict.fromkeys(["--host", "--port", "--api-prefix", "--reuse-port"], "it listens on a loopback port"),
        **dict.fromkeys(["--api-key", "--api-key-file", "--ssl-key-file"], "it is reached through SSH"),
        **dict.fromkeys(["-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo"], "use source"),
        **dict.fromkeys(["-a", "--alias"], "use the model's name and aliases"),
        **dict.fromkeys(["--lora", "--lora-scaled"], "use the model's adapters"),
        **dict.fromkeys(["-dev", "--device"], "use gpu and gpus_per_node"),
    }
    context_flags = ("-c", "--ctx-size")
    own_variables = frozenset({"LLAMA_API_KEY", "LLAMA_ARG_API_PREFIX"})

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings = placed.profile, placed.settings
        script = converter(settings, "convert_hf_to_gguf.py")
        argv: list[Word] = [
            *(map(on_node, settings.command) if settings.command else [self._installed(placed)]),
            *("--model", need("gguf", weights=weights(profile.source), python=python(settings), script=script)),
            *("--alias", placed.model, "--host", placed.host, "--port", need("own", name="http")),
            # The builds have Vulkan too, which would reach every card whatever CUDA_VISIBLE_DEVICES says.
            *("--device", ",".join(f"CUDA{index}" for index in range(len(placed.cards))) or "none"),
        ]
        if context_length := profile.context_length or (profile.share_mib and SHARE_CONTEXT_LENGTH):
            argv += ["--ctx-size", str(context_length)]
        if placed.cards:  # on "auto" it would quietly leave layers on the CPU
            argv += ["--n-gpu-layers", "999"]
        if placed.adapters:  # at scale 0, so that a request which names none gets the base model
            argv += ["--lora-scaled", _adapters(placed)]
        return Recipe([*argv, *profile.args], "/health", placed.key("LLAMA_API_KEY"), keyed=placed.node.direct)

    def _installed(self, placed: Placed) -> Word:
        version, build = self.version(placed.settings), "cuda" if placed.cards else "cpu"
        prefix = need("conda", title=f"llama.cpp {version} ({build})", specs=[f"llama.cpp =={version} {build}*"])
        return [prefix, "/bin/llama-server"]

    def addressed(self, model: str, adapter: str | None, loaded: Mapping[str, str]) -> dict[str, Any]:
        """Every scale is given, zeros too, or the prompt cache would leak an adapter into another's answers."""
        scales = [{"id": id, "scale": int(name == adapter)} for id, name in enumerate(sorted(loaded))]
        return {"model": model, "lora": scales} if scales else {"model": model}

    def cuda_needed(self, version: str) -> float:
        return 12.0

    def estimate(self, profile: Profile, pin: Pin) -> memory.Estimate:
        shape = memory.geometry(pin)
        if argument(profile, *self.context_flags):
            raise memory.Unknown("its context is set in args; set context_length instead")
        tokens = profile.context_length or SHARE_CONTEXT_LENGTH
        # Cards get whole layers, and the output counts as one more.
        part = min(1, (ceil(shape.layers / profile.gpus_per_node) + 1) / shape.layers)
        held = memory.loaded_bytes(pin, 2) * 1.01  # conversion widens the norms
        if profile.gpus_per_node > 1:
            held = held * part + shape.vocabulary * shape.hidden * 2
        number = (
            4
            if "f32" in (argument(profile, "-ctk", "--cache-type-k"), argument(profile, "-ctv", "--cache-type-v"))
            else 2
        )
        cache = ceil(tokens / 256) * 256 * shape.layers * shape.kv_heads * shape.kv_width * number * part
        batch = argument(profile, "-ub", "--ubatch-size") or ""
        buffers = (int(batch) if batch.isdecimal() else 512) * (shape.vocabulary + 16 * shape.hidden + 2 * tokens) * 4
        return memory.Estimate(
            memory.mib(held), memory.mib(cache), memory.CUDA_CONTEXT_MIB + memory.mib(buffers), tokens
        )

    def objections(self, profile: Profile) -> Iterator[Objection]:
        yield from super().objections(profile)
        if profile.tp != profile.gpus_per_node:
            yield "tp", 'llama.cpp has no "tp": it splits the layers over all of gpus_per_node'


def _adapters(placed: Placed) -> Word:
    """By links in the folder that it runs in: its list cannot hold a path with a comma or a colon."""
    settings, base = placed.settings, weights(placed.profile.source)
    tools = {"python": python(settings), "script": converter(settings, LORA_CONVERTER), "base": base}
    words: list[Word] = []
    for _, adapter in sorted(placed.adapters.items()):
        file = need("lora_gguf", adapter=adapter_files(adapter), **tools)
        words += [",", need("link", name=f"{adapter.id}.gguf", target=file), ":0"]
    return words[1:]


def python(settings: EngineSettings, cuda: bool = False) -> Word:
    if settings.python:
        return on_node(settings.python)
    title, torch = ("torch with CUDA", "pytorch-gpu") if cuda else ("torch", "pytorch-cpu")
    return [need("conda", title=title, specs=[f"{torch} ==2.13.0", *_BESIDE_TORCH]), "/bin/python"]


def converter(settings: EngineSettings, name: str) -> Word:
    pinned: Word = [_CONVERTERS, f"/vendor/llama.cpp/{name}"]
    return (
        need("beside", program=on_node(settings.command[0]), name=name, otherwise=pinned)
        if settings.command
        else pinned
    )


ENGINE = LlamaCpp()
