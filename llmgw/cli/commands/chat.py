import sys
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import as_json, sanitize
from llmgw.control.engine_client import find_model, ready_engine
from llmgw.engines import apis_of
from llmgw.engines.api import CHAT
from llmgw.model.errors import LlmgwError
from llmgw.model.gateway import split_adapter

EXAMPLE = 'llmgw chat smol "What is the capital of France?"'


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="its name or an alias, or MODEL:JOB for an adapter")
    parser.add_argument("text", metavar="TEXT", help="what to ask")
    options.add_source(parser)
    options.add_json(parser)
    parser.add_argument(
        "--max-tokens", type=options.whole_number, default=256, help="the longest answer (default: 256)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, gives the likeliest answer")


def run(args: Namespace) -> None:
    desired = options.read_config_or_cached(args)
    name, adapter = split_adapter(args.model, desired.aliased)
    model = find_model(desired, name)
    if not any(CHAT in api["routes"] for profile in model.profiles for api in apis_of(profile, desired.nodes)):
        raise LlmgwError(f"{model.name} runs on {model.profiles[0].engine}, which does not chat")
    request = {
        "messages": [{"role": "user", "content": args.text}],
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
    }
    with live.connected(desired) as fleet:
        engine = ready_engine(fleet, model, adapter)
        pieces = engine.chat(request | engine.addressed(adapter))
        if args.json:
            where = {
                "model": model.name,
                "adapter": adapter or None,
                "replica": engine.replica,
                "node": engine.session.name,
            }
            sys.stdout.write(as_json({"format": 1, **where, "answer": "".join(pieces)}))
            return
        for piece in pieces:
            print(sanitize(piece), end="", flush=True)
        print()
