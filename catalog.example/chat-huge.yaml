# yaml-language-server: $schema=../schemas/model.schema.json
# One replica across two nodes: tensor-parallel within each, and pipelined between them.
name: chat-huge
source: hf://Qwen/Qwen3-235B-A22B-FP8
priority: 20
node_selector: {fabric: infiniband}
profiles:
  - name: two-nodes
    engine: vllm
    gpu_class: h100-80g
    gpus_per_node: 4
    nodes: 2
    context_length: 32768
