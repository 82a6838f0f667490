"""Connections to the fleet, for the commands that need no lease."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from llmgw.cli import options
from llmgw.control.apply import require_a_node
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.observe import Observer
from llmgw.control.fleet.state import ReplicatedState
from llmgw.model.desired import Cluster, Desired
from llmgw.model.snapshot import Snapshot


@contextmanager
def connected(cluster: Cluster) -> Iterator[Fleet]:
    with Fleet(cluster) as fleet:
        fleet.connect()
        yield fleet


def observe(cluster: Cluster) -> tuple[Snapshot, str]:
    """The snapshot, and the errors of any nodes whose identity is in doubt."""
    with connected(cluster) as fleet:
        return Observer(fleet).snapshot(), fleet.rivals()


@contextmanager
def open_cluster_state(args: Namespace, *, catalog: bool = False) -> Iterator[tuple[Desired, Fleet, ReplicatedState]]:
    """For writing a request to the cluster state. This must work when git is down or its tip is invalid."""
    desired = options.read_config_or_cached(args, catalog=catalog)
    with connected(desired) as fleet:
        require_a_node(fleet)
        cluster_state = ReplicatedState(fleet)
        cluster_state.read()
        yield desired, fleet, cluster_state
