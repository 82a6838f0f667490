from argparse import ArgumentParser, Namespace

import shtab

from llmgw.cli.main import COMMANDS, parser_for

EXAMPLE = "llmgw completion bash > ~/.local/share/bash-completion/completions/llmgw"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run(args: Namespace) -> None:
    print(shtab.complete(parser_for(*COMMANDS), args.shell))
