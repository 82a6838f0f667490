"""The preparer: a child of the supervisor, to which it reports on stdout. What it prints lands in the replica's log."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path

from llmgw.agent.folder import Folder
from llmgw.agent.home import Home
from llmgw.agent.messages import PreparerMessage
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.dependencies import RESOLVERS
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import frame
from llmgw.protocol.launch import Command


def main(home: str, id: str, only: str = "", name: str = "") -> None:
    """`only` is "adapter" to fetch one adapter for a running engine, or "check" to prepare one check of a trial."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: PreparerMessage) -> None:
        sys.stdout.flush()
        output.write(frame(message))
        output.flush()

    context = Context(Folder(Home(Path(home)), id), RESOLVERS, send)
    try:
        command = _command(context.folder, only, name)
        argv = [context.resolve(arg) for arg in command["argv"]]
        env = {key: context.resolve(arg) for key, arg in command["env"].items()}
        facts = {key: context.resolve(arg) for key, arg in command.get("facts", {}).items()}
        send({"command": {"argv": argv, "env": env, "facts": facts}})
    except Refusal as refusal:
        send({"failure": refusal.failure()})
    except OSError as error:
        kind = ErrorKind.DOWNLOAD if error.errno in (errno.ENOSPC, errno.EDQUOT) else ErrorKind.ENGINE
        send({"failure": Refusal(f"{context.doing}: {error}", kind).failure()})
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        send({"failure": Refusal(f"{context.doing}: {error!r}", ErrorKind.ENGINE).failure()})
    os._exit(0)  # rattler's threads can crash an orderly shutdown


def _command(folder: Folder, only: str, name: str) -> Command:
    if only == "adapter" and (request := folder.load_request()) and request["adapters"]:
        return {"argv": [request["adapters"][name]["files"]], "env": {}}
    command = folder.require()["command"]
    if only == "check" and (trial := folder.require_replica().get("trial")):
        return {"argv": trial["checks"][name], "env": command["env"]}
    return command
