"""Where the store is."""

import os
from pathlib import Path


def state_dir() -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "llmgw"
    return Path(os.environ.get("LLMGW_STATE_DIR") or default).expanduser().absolute()
