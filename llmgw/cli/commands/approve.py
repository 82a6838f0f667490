from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import show
from llmgw.model.errors import LlmgwError

EXAMPLE = "llmgw approve 4f2a9c1"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "commit",
        metavar="COMMIT",
        nargs="?",
        default="",
        help="the first digits of a commit: approve only if it is the one held",
    )
    options.add_source(parser)


def run(args: Namespace) -> None:
    with live.requesting(args) as (_, record):
        fetched = record.view().fetched
        if not (fetched and fetched.revision and fetched.held):
            raise LlmgwError("the loop holds no commit; for an apply by hand, pass --allow-mass-stop")
        if not fetched.revision.startswith(args.commit):
            raise LlmgwError(f"the commit that is held is {fetched.revision}, and not {args.commit}")
        record.request(f"approved/{fetched.revision}")
    show([[f"Approved {fetched.revision}: {fetched.held}."]])
