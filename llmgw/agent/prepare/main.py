"""The preparer: a child of the supervisor, to which it reports on stdout. What it prints lands in the replica's log."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path

from llmgw.agent.home import Home
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.dependencies import RESOLVERS
from llmgw.agent.replica import Folder
from llmgw.agent.wire import Json, frame
from llmgw.protocol.errors import ErrorKind, Refusal


def main(home: str, id: str, only: str = "", name: str = "") -> None:
    """`only` is "adapter", to fetch one for an engine that runs, or "check", to prepare one of a trial's."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def tell(message: Json) -> None:
        sys.stdout.flush()
        output.write(frame(message))
        output.flush()

    context = Context(Folder(Home(Path(home)), id), RESOLVERS, tell)
    try:
        command = context.launch["command"]
        if only == "adapter":
            command = {"argv": [context.folder.read("load")["adapters"][name]["files"]]}
        elif only == "check":
            command = {"argv": context.launch["trial"]["checks"][name], "env": command["env"]}
        argv = [context.resolve(word) for word in command["argv"]]
        env, facts = (
            {key: context.resolve(w) for key, w in command.get(part, {}).items()} for part in ("env", "facts")
        )
        tell({"command": {"argv": argv, "env": env, "facts": facts}})
    except Refusal as refusal:
        tell({"failure": refusal.failure()})
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        tell(
            {
                "failure": Refusal(
                    f"{context.doing}: {error}", ErrorKind.DOWNLOAD if full else ErrorKind.ENGINE
                ).failure()
            }
        )
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        tell({"failure": Refusal(f"{context.doing}: {error!r}", ErrorKind.ENGINE).failure()})
    os._exit(0)  # rattler's threads can crash an orderly shutdown
