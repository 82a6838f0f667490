"""Which engines `llmgw init` writes into a first config."""

from llmgw.engines import llamacpp, vllm
from llmgw.model.snapshot import SeenGpu

FOR_CPUS = llamacpp.ENGINE.name
PREFERRED = vllm.ENGINE.name
WHY_NOT_PREFERRED = "for the GPUs or drivers that are too old for vLLM"


def for_gpu(cuda: str | None, gpu: SeenGpu) -> str | None:
    """The first engine whose default build runs on this GPU and driver."""
    engines = (vllm.ENGINE, llamacpp.ENGINE) if cuda else ()
    return next((engine.name for engine in engines if engine.requirement(engine.default_version).fits(cuda, gpu)), None)
