# A chat model that needs no GPU.
name: smol
source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
profiles:
  - name: cpu
    engine: llamacpp
    context_length: 2048
