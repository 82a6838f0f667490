"""Scripts that run on a node in an engine's own Python. They import nothing of llmgw."""
