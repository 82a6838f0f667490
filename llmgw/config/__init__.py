"""YAML to `Desired`, with file and line in every error."""
