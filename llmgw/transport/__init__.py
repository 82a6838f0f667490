"""Reaching a node's agent: over SSH, or as a child process."""
