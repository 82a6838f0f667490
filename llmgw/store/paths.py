"""Where the state directory is."""

import os
from pathlib import Path

from llmgw.agent.artifacts import ArtifactStore


def state_dir() -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "llmgw"
    return Path(os.environ.get("LLMGW_STATE_DIR") or default).expanduser().absolute()


def artifacts(cluster: str) -> ArtifactStore:
    return ArtifactStore(state_dir() / "artifacts" / cluster)
