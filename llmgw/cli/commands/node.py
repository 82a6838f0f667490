import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial

from llmgw.cli import live, options
from llmgw.cli.console import Console
from llmgw.cli.render.output import note, show
from llmgw.control.apply import Apply
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.lease import Held, holder_of
from llmgw.control.fleet.state import ReplicatedState
from llmgw.model.errors import LlmgwError
from llmgw.model.text import count, no_node, some
from llmgw.planner.teardown import plan_drain
from llmgw.protocol.report import ENDED
from llmgw.protocol.slurm import SlurmNodeState

EXAMPLE = "llmgw node drain cuda01 --wait"


def configure(parser: ArgumentParser) -> None:
    verbs = "drain: move its replicas off. undrain: use it again. forget: stop reporting one that left cluster.yaml"
    parser.add_argument("verb", choices=["drain", "undrain", "forget"], help=verbs)
    parser.add_argument("node", metavar="NODE")
    options.add_source(parser)
    parser.add_argument("--reason", default="", help="shown in plan and status")
    parser.add_argument("--wait", action="store_true", help="return only when the node is safe to reboot")
    parser.add_argument("--timeout", type=options.duration, help="give up waiting after this long, as in 10m")


def run(args: Namespace) -> None:
    name = args.node
    with live.open_cluster_state(args) as (_, fleet, cluster_state):
        if args.verb == "forget":
            if name in fleet.sessions or not cluster_state.get(f"node/{name}"):
                raise LlmgwError(f"{name} is not a node that has left cluster.yaml")
            cluster_state.withdraw(f"node/{name}")
            message = f"{name} is forgotten. Whatever still runs there is no longer reported."
        elif args.verb == "undrain" and cluster_state.get(f"drain/{name}"):
            cluster_state.withdraw(f"drain/{name}")
            message = f"{name} is no longer drained."
        elif name not in fleet.sessions:
            raise LlmgwError(". ".join(no_node(name, fleet.sessions)).strip())
        elif args.verb == "undrain":
            state = fleet.sessions[name].node.state
            message = f"{name} was not drained by `llmgw node drain`; in cluster.yaml it is {state}."
        else:
            cluster_state.request(f"drain/{name}", args.reason)
            message = f"{name} is drained until `llmgw node undrain {name}`; "
            message += "the controller or the next apply moves its replicas."
            if args.wait:
                _wait_until_empty(fleet, cluster_state, args)
                message = f"{name} runs nothing, and is safe to reboot. Afterwards: llmgw node undrain {name}"
    show([[message]])


def _wait_until_empty(fleet: Fleet, cluster_state: ReplicatedState, args: Namespace) -> None:
    """Leaves the work to the lease's holder. If there is none, takes the drain's own steps, and no others."""
    session, deadline, reported = fleet.sessions[args.node], args.timeout and time.monotonic() + args.timeout, None
    while True:
        session.require_link()
        remaining = [
            view["id"]
            for view in (*session.report["replicas"], *session.report["trainers"])
            if view["state"] not in ENDED
        ]
        slurm = session.report["slurm"]
        if slurm and not SlurmNodeState.of(slurm).free:
            remaining.append(count(jobs, "Slurm job") if (jobs := slurm.get("jobs")) else "whatever Slurm may run")
        if not remaining:
            return
        if deadline and time.monotonic() > deadline:
            raise LlmgwError(f"{session.name} still runs {some(remaining)} after {args.timeout:g}s, and stays drained")
        if remaining != reported:
            note(f"Waiting for {some(reported := remaining)} to leave {session.name}")
        if not holder_of(fleet):
            cluster_state.read()
            desired = options.read_target_config(args, cluster_state.view())
            planner = partial(plan_drain, args.node)
            timeout = deadline and max(deadline - time.monotonic(), 0.001)
            with suppress(Held):
                Apply(
                    desired, Console(desired, ask=False), "node drain", planner, whole=False, wait=True, timeout=timeout
                ).run()
        time.sleep(0.25)
        fleet.refresh()
