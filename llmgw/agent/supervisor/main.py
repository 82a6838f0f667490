"""The program that supervises one folder."""

import sys
from pathlib import Path

from llmgw.agent.folder import Folder
from llmgw.agent.home import Home
from llmgw.agent.messages import Handover
from llmgw.agent.supervisor.job import JobSupervisor
from llmgw.agent.supervisor.replica import ReplicaSupervisor
from llmgw.agent.supervisor.trial import TrialSupervisor
from llmgw.protocol.framing import unframe
from llmgw.protocol.launch import is_detached


def main(home: str, id: str) -> None:
    handover, folder = unframe(sys.stdin.buffer.read().strip(), Handover), Folder(Home(Path(home)), id)
    if not handover:  # the agent died before it wrote this process to status.json
        return
    launch, status = folder.require(), folder.status()
    assert status
    if "output" in launch and is_detached(launch):
        from llmgw.agent.supervisor.container import ContainerJobSupervisor

        ContainerJobSupervisor(folder, launch, status, handover).run()
    elif "output" in launch:
        JobSupervisor(folder, launch, status, handover).run()
    elif is_detached(launch):
        from llmgw.agent.supervisor.container import ContainerSupervisor, ContainerTrialSupervisor

        (ContainerTrialSupervisor if "trial" in launch else ContainerSupervisor)(folder, launch, status, handover).run()
    else:
        (TrialSupervisor if "trial" in launch else ReplicaSupervisor)(folder, launch, status, handover).run()
