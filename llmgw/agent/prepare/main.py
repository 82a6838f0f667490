"""The preparer: a child of the supervisor, to which it reports on stdout. What it prints lands in the replica's log."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path

from llmgw.agent.folder import Folder
from llmgw.agent.home import Home
from llmgw.agent.messages import PreparedCommand, PreparerMessage
from llmgw.agent.prepare import uninstall
from llmgw.agent.prepare.container import in_container
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.dependencies import RESOLVERS
from llmgw.protocol.errors import ErrorKind, Refusal
from llmgw.protocol.framing import frame
from llmgw.protocol.launch import Command


def main(home: str, id: str, only: str = "", name: str = "") -> None:
    """`only` is "adapter" to fetch one adapter for a running engine. For a trial, it is "install" or "check"."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: PreparerMessage) -> None:
        sys.stdout.flush()
        output.write(frame(message))  # in one piece, whichever thread calls
        output.flush()

    context = Context(Folder(Home(Path(home)), id), RESOLVERS, send)
    try:
        uninstall.await_end(context.engines)
        command = _command(context.folder, only, name)
        argv = list(context.arguments(command["argv"]))
        env = {key: context.resolve(arg) for key, arg in command["env"].items()}
        facts = {key: context.resolve(arg) for key, arg in command.get("facts", {}).items()}
        prepared: PreparedCommand = {"argv": argv, "env": env, "facts": facts}
        is_contained = "container" in context.launch and only != "adapter"
        send({"command": in_container(context, prepared) if is_contained else prepared})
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
    if only == "install":  # the program, without the weights that its arguments name
        return {"argv": command["argv"][:1], "env": {"PATH": command["env"].get("PATH", os.environ["PATH"])}}
    return command
