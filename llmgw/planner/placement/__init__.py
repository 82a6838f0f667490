"""Chooses nodes and GPUs. Nothing here writes a step."""
