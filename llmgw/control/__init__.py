"""Observing the fleet and carrying out plans."""
