# yaml-language-server: $schema=../schemas/model.schema.json
# A gated model on four large GPUs. It needs HF_TOKEN: {env: HF_TOKEN} under download_env in cluster.yaml.
name: chat-large
source: hf://meta-llama/Llama-3.3-70B-Instruct
priority: 20
profiles:
  - name: four-GPUs
    engine: vllm
    gpu: {min_compute_capability: 8.0, min_memory_gb: 80}
    gpus_per_node: 4
    context_length: 32768
    args: [--enable-auto-tool-choice, --tool-call-parser, llama3_json]
