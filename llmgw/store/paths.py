"""Where the store is."""

import os
from pathlib import Path

from llmgw.agent.shelf import Shelf


def state_dir() -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "llmgw"
    return Path(os.environ.get("LLMGW_STATE_DIR") or default).expanduser().absolute()


def artifacts(cluster: str) -> Shelf:
    return Shelf(state_dir() / "artifacts" / cluster)
