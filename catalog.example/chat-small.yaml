# yaml-language-server: $schema=../schemas/model.schema.json
# A small chat model that shares a GPU with others.
name: chat-small
source: hf://Qwen/Qwen2.5-1.5B-Instruct
aliases: [Qwen/Qwen2.5-1.5B-Instruct]
replicas: 2
profiles:
  - name: shared
    engine: vllm
    gpu: {min_compute_capability: 7.5}
    gpu_memory_mib: 7000      # or auto, after `llmgw lock`
    context_length: 8192
