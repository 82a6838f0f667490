"""The program that supervises one folder."""

from __future__ import annotations

import sys
from pathlib import Path

from llmgw.agent.home import Home
from llmgw.agent.job import JobSupervisor
from llmgw.agent.replica import Folder
from llmgw.agent.supervisor import Supervisor
from llmgw.agent.trial import TrialSupervisor
from llmgw.agent.wire import unframe


def main(home: str, id: str) -> None:
    handover, folder = unframe(sys.stdin.buffer.read().strip()), Folder(Home(Path(home)), id)
    if handover:  # else the agent died before this process was on record
        launch = folder.require()
        kind = TrialSupervisor if "trial" in launch else JobSupervisor if "job" in launch["replica"] else Supervisor
        kind(folder, handover).run()
