"""The supervisor: a detached process that sees one replica, trainer or trial from its downloads to its end.

It never restarts an engine. It records the failure, and the next plan decides what to do. An engine outlives even its
supervisor, because it holds both ends of the pipe that it prints to. The next agent to look then starts a new
supervisor, which adopts the engine.
"""
