"""Finds the command, and turns errors into messages. Only the command that is asked for is imported."""

import argparse
import atexit
import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

from llmgw import __version__
from llmgw.model.errors import LlmgwError

COMMANDS = {
    "init": "write a small working config repo",
    "validate": "check the config; contacts no node",
    "lock": "pin engine versions and weights in llmgw.lock",
    "render": "show the command line, environment and files that a model's engines would get",
    "observe": "print the fleet's snapshot as JSON",
    "plan": "show the steps that would make the fleet match the config",
    "apply": "plan, ask, carry the plan out, and wait until all is ready",
    "prefetch": "put engines and weights on the nodes that could run them, and start nothing",
    "run": "run the controller: pull, observe, plan and apply, until stopped",
    "gateway": "serve one endpoint for OpenAI's and Anthropic's clients, and the fleet page",
    "status": "show the nodes, their GPUs and the replicas",
    "history": "show the applies that this controller made",
    "doctor": "check each node, and say how to fix what is wrong",
    "logs": "show what a model's engines printed",
    "chat": "get one answer from a ready replica",
    "check": "run a model's checks on the replicas that serve now",
    "generate": "run a model's workflow, and save what it makes",
    "train": "list, show, follow, download, cancel or retry training jobs",
    "retry": "try a parked or backing-off model again",
    "restart": "replace a model's replicas, as after a secret has changed",
    "pause": "make the controller release the fleet, so that a person can apply",
    "resume": "end a pause",
    "approve": "approve a commit that would stop most models",
    "node": "drain a node for maintenance, or end that",
    "key": "make, list or revoke the gateway's API keys",
    "usage": "sum the gateways' requests and tokens by team, key, model or day",
    "destroy": "stop everything that llmgw started",
    "completion": "print a script that completes llmgw in a shell",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse's own exit code is 2, which `plan --detailed-exitcode` gives another meaning."""
        self.print_usage(sys.stderr)
        self.exit(1, f"error: {message}\n")


def parser_for(*commands_wanted: str) -> Parser:
    parser = Parser(prog="llmgw", description="GitOps for GPU machines, without Kubernetes.", allow_abbrev=False)
    parser.epilog = "Example: llmgw init fleet && llmgw plan -C fleet"
    parser.add_argument("--version", action="version", version=f"llmgw {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    # All the commands are listed only if none is named, as for --help.
    for name in [name for name in COMMANDS if name in commands_wanted] or COMMANDS:
        summary = COMMANDS[name]
        child = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        if name in commands_wanted:
            module = import_module(f"llmgw.cli.commands.{name}")
            module.configure(child)
            child.epilog = f"Example: {module.EXAMPLE}"
            child.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    gc.disable()  # imports leave next to no garbage, and looking for it would take a tenth of their time
    parser = parser_for(*argv[:1])
    gc.freeze()  # or the first collection would search all that was imported
    gc.enable()
    if argv and argv[0] not in COMMANDS and not argv[0].startswith("-"):
        from llmgw.model.text import did_you_mean

        parser.error(f'there is no command "{argv[0]}"; {did_you_mean(argv[0], COMMANDS) or "see llmgw --help"}')
    if argv and argv[0].startswith(("-C", "--ref", "--path", "--json")):
        parser.error(f"{argv[0]} goes after the command's name, as in: llmgw plan -C SOURCE")
    args = parser.parse_args(argv)
    atexit.register(gc.freeze)  # or Python would search a large fleet's objects for garbage as it exits
    try:
        code: int = args.run(args) or 0
        sys.stdout.flush()
        return code
    except LlmgwError as error:
        message = error.printed()
    except KeyboardInterrupt:
        message = "error: interrupted"
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 1
    from llmgw.cli.render.output import show_error

    show_error(message)
    return 1
