"""Renders plans, status and progress for the terminal."""
