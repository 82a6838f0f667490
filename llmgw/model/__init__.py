"""The data model (not a language model): the frozen values Desired, Snapshot and Plan, which all packages share."""
