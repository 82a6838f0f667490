# yaml-language-server: $schema=../schemas/model.schema.json
# Image to 3D mesh: llmgw generate mesh --image chair.png
name: mesh
source: hf://Comfy-Org/hunyuan3D_2.0_repackaged/split_files/hunyuan3d-dit-v2_fp16.safetensors
comfyui:
  workflow: catalog/workflows/mesh.json
  output: meshes
  inputs: {image: picture.image, seed: sampler.seed}
profiles:
  - name: any
    engine: comfyui
    gpu: {min_memory_gb: 12}
