"""The supervisor: a detached process that runs one replica, trainer or trial from its downloads to its end.

A supervisor never restarts an engine. When the engine crashes or hangs, the supervisor records the failure in
status.json (replica.py). The controller's next plan starts a new replica after a backoff, which
planner/state/failures.py works out from those records.

An engine outlives its supervisor, because the engine holds both ends of the pipe that it prints to. The next agent that
lists the replicas then starts a new supervisor, which adopts the engine.
"""
