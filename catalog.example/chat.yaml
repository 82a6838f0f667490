# yaml-language-server: $schema=../schemas/model.schema.json
# fp8 weights on GPUs that compute in fp8, and 16-bit weights on the others.
name: chat
source: hf://Qwen/Qwen3-8B
replicas: 3
priority: 10
profiles:
  - name: fp8
    engine: vllm
    priority: 10
    source: hf://Qwen/Qwen3-8B-FP8
    gpu: {min_compute_capability: 8.9, min_memory_gb: 20}
    context_length: 16384
  - name: half
    engine: vllm
    gpu: {min_memory_gb: 24}
    context_length: 16384
