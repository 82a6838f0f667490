# yaml-language-server: $schema=../schemas/model.schema.json
# Embeddings: on a small part of a GPU if there is room, and otherwise on a CPU.
name: embed
source: hf://sentence-transformers/all-MiniLM-L6-v2
replicas: 2
profiles:
  - name: GPU
    engine: llamacpp
    priority: 10
    gpu: {}
    gpu_memory_mib: 1200
    context_length: 512
    args: &embeddings [--embeddings]
  - name: cpu
    engine: llamacpp
    context_length: 512
    args: *embeddings
