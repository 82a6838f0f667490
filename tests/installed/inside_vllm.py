"""Puts command lines to the real vLLM as far as it goes with no GPU. It runs in vLLM's own Python.

`inside_vllm.py DEPTH CASES ANSWERS`: CASES is a JSON list of command lines. Each answer has `error`, or what was found:

    parse      the argument parser accepts it
    configure  so do the model's, the scheduler's and the parallel config; the settings that come of it
    cache      the model is built with no storage, and vLLM's own arithmetic gives the KV cache that it insists on
"""

import json
import multiprocessing
import sys
import tempfile
import traceback
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

PARSER, SERVE = FlexibleArgumentParser(), ServeSubcommand()
SERVE.subparser_init(PARSER.add_subparsers(dest="subparser"))


def answer(depth, argv):
    args = PARSER.parse_args(argv)
    SERVE.validate(args)
    if depth == "parse":
        return {}
    args.model = args.model_tag
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless)
    found = {
        "gpu": current_platform.get_device_name(0),
        "gpus": config.parallel_config.world_size_across_dp,
        "dtype": str(config.model_config.dtype),
        "context_length": config.model_config.max_model_len,
        "sequences": config.scheduler_config.max_num_seqs,
        "batch": config.scheduler_config.max_num_batched_tokens,
    }
    return found | ({"cache_bytes": cache_bytes(config)} if depth == "cache" else {})


def cache_bytes(config):
    """The steps of vLLM's worker and engine core, for the first tensor-parallel rank."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends import utils
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    with set_current_vllm_config(config):
        build_without_storage(config)
        current_platform.update_block_size_for_backend(config)
        register_all_kvcache_specs(config)
        specs = get_kv_cache_spec(config)
        layers = config.compilation_config.static_forward_context
        layouts = utils.get_supported_kv_cache_layouts({layers[name].get_attn_backend() for name in specs})
        utils.resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], list(specs.values()))
        groups, builder = planning.get_global_kv_cache_groups(config, [specs]), get_kv_cache_config_builder(config)
        request = planning._max_memory_usage_bytes_from_groups(builder, config, groups)
        block = planning._pool_bytes_per_block_from_builder(builder, config, groups)
    has_state = any(type(spec).__name__ == "MambaSpec" for spec in specs.values())
    return max(request, block * config.scheduler_config.max_num_seqs * has_state)


def build_without_storage(config):
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    def group(size):
        return MagicMock(world_size=size, rank=0, rank_in_group=0, local_rank=0, is_first_rank=True, is_last_rank=True)

    for name in "_WORLD", "_PP", "_DP", "_DCP", "_PCP":
        setattr(parallel_state, name, group(1))
    size = config.parallel_config.tensor_parallel_size
    parallel_state._TP = parallel_state._EP = parallel_state._ETP = group(size)
    parallel_state._EP.device_group.size.return_value, parallel_state._EP.device_group.rank.return_value = size, 0
    h100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=80 * 2**30, name="H100")
    torch.cuda.get_device_properties, torch.cuda.get_device_capability = lambda *_: h100, lambda *_: (9, 0)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "meta"
    torch.cuda.Stream = torch.cuda.Event = torch.Event = torch.cuda.current_stream = MagicMock()
    type(current_platform).device_type, type(current_platform).current_device = "meta", lambda _: "meta"
    config.device_config.device = torch.device("meta")
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        initialize_model(config)


def run(job):
    with tempfile.TemporaryFile("w+") as errors:
        sys.stderr = errors
        try:
            return answer(*job)
        except (Exception, SystemExit):
            errors.seek(0)
            return {"error": errors.read()[-500:] + traceback.format_exc()[-1500:]}


if __name__ == "__main__":
    depth, cases, answers = sys.argv[1:]
    with open(cases) as file, multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = pool.map(run, [(depth, case) for case in json.load(file)], chunksize=1)
    with open(answers, "w") as file:
        json.dump(results, file)
