"""Reads the gateways' usage from the nodes."""

from collections.abc import Iterator

from llmgw.cli.render.output import warn
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.usage import UsageStore, latest_of
from llmgw.model.errors import LlmgwError
from llmgw.model.text import some
from llmgw.protocol.usage import Sheet


def read_sheets(fleet: Fleet, since: str) -> Iterator[Sheet]:
    """It warns of whatever may make the sums too low."""
    store = UsageStore(fleet, patience=max(node.ssh.timeout for node in fleet.cluster.nodes))
    if not (indexes := store.indexes(fleet.reachable(), since)):
        raise LlmgwError("no node could read its usage records")
    state_nodes = fleet.in_storage_order()[: fleet.cluster.policy.keepers]
    if absent := [session.name for session in state_nodes if session not in indexes]:
        warn([f"{some(absent)} did not answer; usage that is stored only there is left out"])
    read = {}
    for sheet in store.newest(indexes, latest_of(indexes)):
        read[sheet["name"]] = sheet["sequence"]
        yield sheet
    damaged = latest_of(store.damaged(indexes, since))
    behind = {name for name, sequence in damaged.items() if sequence > read.get(name, 0)}
    if unread := sorted(behind | (latest_of(indexes).keys() - read.keys())):
        warn([f"these usage records are damaged on every node, and are left out in whole or in part: {some(unread)}"])
