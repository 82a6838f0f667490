"""Carrying out the steps about jobs."""
