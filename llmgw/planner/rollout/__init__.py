"""Brings each model's replicas to what the config asks for."""
