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
        help="the first digits of a commit: approve only if it is the one awaiting approval",
    )
    options.add_source(parser)


def run(args: Namespace) -> None:
    with live.open_cluster_state(args) as (_, _, cluster_state):
        fetched = cluster_state.view().fetched
        if not (fetched and fetched.revision and fetched.awaiting_approval):
            raise LlmgwError("no commit is awaiting approval; for an apply by hand, pass --allow-mass-stop")
        if not fetched.revision.startswith(args.commit):
            raise LlmgwError(f"the commit that is awaiting approval is {fetched.revision}, and not {args.commit}")
        cluster_state.request(f"approved/{fetched.revision}")
    show([[f"Approved {fetched.revision}: {fetched.awaiting_approval}."]])
