"""`llmgw doctor`: what is wrong with a node, and how to fix it."""
