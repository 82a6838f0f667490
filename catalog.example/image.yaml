# yaml-language-server: $schema=../schemas/model.schema.json
# Text to image: llmgw generate image "a lighthouse at dusk"
name: image
source: hf://stabilityai/stable-diffusion-xl-base-1.0/sd_xl_base_1.0.safetensors
comfyui:
  workflow: catalog/workflows/image.json
  output: images
  inputs: {prompt: positive.text, seed: sampler.seed}
profiles:
  - name: bf16
    engine: comfyui
    priority: 10
    gpu: {min_compute_capability: 8.0, min_memory_gb: 12}
    args: [--bf16-unet]
  - name: fp16
    engine: comfyui
    gpu: {min_memory_gb: 12}
