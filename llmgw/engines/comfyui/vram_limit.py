"""A custom node with no nodes, which holds ComfyUI to its VRAM limit. It is never imported by llmgw.

ComfyUI's own --reserve-vram is taken off the VRAM that is free, so it would count a neighbour's use twice. Here torch
refuses to allocate past the limit, and reports no more as free, so that ComfyUI offloads weights in time.
"""

import importlib
import os
from typing import Any

NODE_CLASS_MAPPINGS: dict[str, type] = {}
_LIMIT = int(os.environ["LLMGW_TORCH_LIMIT_MIB"]) * 2**20
_cuda = importlib.import_module("torch").cuda
_whole_gpu = _cuda.mem_get_info


def _within_the_limit(device: Any = None) -> tuple[int, int]:
    free, total = _whole_gpu(device)
    return max(min(free, _LIMIT - _cuda.memory_reserved(device)), 0), min(total, _LIMIT)


for _index in range(_cuda.device_count()):
    _cuda.set_per_process_memory_fraction(min(_LIMIT / _cuda.get_device_properties(_index).total_memory, 1.0), _index)
_cuda.mem_get_info = _within_the_limit
