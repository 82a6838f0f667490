import time
from argparse import ArgumentParser, Namespace

from llmgw.cli import live, options
from llmgw.cli.render.output import show
from llmgw.control.fleet.lease import controller_holds, holder_of

EXAMPLE = 'llmgw pause --reason "hotfix by hand"'


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--reason", default="", help="shown in plan and status")


def run(args: Namespace) -> None:
    with live.open_cluster_state(args) as (_, fleet, cluster_state):
        cluster_state.request("pause", args.reason)
        deadline = time.monotonic() + fleet.cluster.policy.lease_timeout
        while controller_holds(fleet) and time.monotonic() < deadline:
            time.sleep(0.1)
            fleet.refresh()
        holder = holder_of(fleet)
    still = f" The fleet is still held by {holder}." if holder else ""
    show([[f"Paused: no controller changes anything until `llmgw resume`, and the engines go on serving.{still}"]])
