"""The frozen values that every other package speaks in: Desired, Snapshot and Plan."""
