"""Asks an engine what protocol/readiness.py describes, and judges its answers."""
