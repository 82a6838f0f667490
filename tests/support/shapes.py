"""The sizes of some published models, as a config.json gives them: one model for each kind of KV cache."""


def _model(architecture, model_type, layers, hidden, heads, kv_heads, vocabulary, context, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": context}
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16", **sizes, **more}


LLAMA_3_8B = _model("LlamaForCausalLM", "llama", 32, 4096, 32, 8, 128256, 131072)  # 128 KiB of cache a token
QWEN_2_5_1_5B = _model("Qwen2ForCausalLM", "qwen2", 28, 1536, 12, 2, 151936, 32768, intermediate_size=8960)
QWEN_2_5_1_5B |= {"sliding_window": 32768, "use_sliding_window": False}
GEMMA_2_2B = _model("Gemma2ForCausalLM", "gemma2", 26, 2304, 8, 4, 256000, 8192, head_dim=256, sliding_window=4096)
GEMMA_3_4B = {  # it leaves most of its sizes to transformers' defaults
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 34,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
MISTRAL_7B = _model("MistralForCausalLM", "mistral", 32, 4096, 32, 8, 32000, 32768, sliding_window=4096)
VICUNA_16K = _model("LlamaForCausalLM", "llama", 32, 4096, 32, 32, 32000, 4096)
VICUNA_16K |= {"rope_scaling": {"type": "linear", "factor": 4.0}}
GPT_OSS_20B = _model("GptOssForCausalLM", "gpt_oss", 24, 2880, 64, 8, 201088, 131072, head_dim=64, sliding_window=128)
GPT_OSS_20B |= {"layer_types": ["sliding_attention", "full_attention"] * 12, "num_local_experts": 32}
QWEN_3_5_27B = _model("Qwen3_5ForCausalLM", "qwen3_5_text", 64, 5120, 24, 4, 248320, 262144, head_dim=256)
QWEN_3_5_27B |= {
    "intermediate_size": 17408,
    "layer_types": [*["linear_attention"] * 3, "full_attention"] * 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
}
ALL = {name: config for name, config in dict(vars()).items() if name.isupper()}
