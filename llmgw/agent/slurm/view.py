"""One look at this node in Slurm: its state, other people's jobs on it, and who has each GPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from llmgw.agent import nvml
from llmgw.agent.slurm import fields, gres, jobs
from llmgw.agent.slurm.client import Client
from llmgw.agent.slurm.fields import Fields
from llmgw.agent.slurm.placeholders import Placeholder, Placeholders
from llmgw.agent.slurm.site import Site
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import GpusView, SlurmInterest, SlurmReport


class Look(NamedTuple):
    report: SlurmReport
    placeholders: Sequence[Placeholder] = ()


def look(
    client: Client,
    placeholders: Placeholders,
    name: str,
    interest: SlurmInterest,
    sharing: bool,
    local: Collection[str],
) -> Look:
    """`local` has the jobs with processes here. Jobs are read after the node, so that one that just began is seen."""
    node = client.node(name)
    ends = {**dict.fromkeys(local), **jobs.on_nodes(client, [name])}
    own = placeholders.read() if ends or sharing else []
    others = [end for id, end in ends.items() if all(id != each.id for each in own)]
    site = Site(client, node, managed=bool(interest.get("managed")))
    notes = [*site.power_saving(), *(site.for_gpus() if interest.get("gpus") else ())]
    report: SlurmReport = {
        "state": node["State"],
        "reason": node["Reason"] or None,
        "jobs": len(others),
        "jobs_end": max(filter(None, others)) if others and all(others) else None,
        "sharing": sharing or any(each.is_live for each in own) or None,
    }
    risks = [note for note in notes if note["fix"] and not note.get("quiet")]
    if warnings := [f"{note['message']}; {note['fix']}" for note in risks if not note["refuses"]]:
        report["warnings"] = warnings
    if interest.get("gpus") or report["sharing"]:
        refusal = next((f"{note['message']}; {note['fix']}" for note in risks if note["refuses"]), None)
        try:
            uuids = gres.uuids_by_index(node, gres.config_folder(client.config), nvml.DRIVER.read().gpus)
        except Refusal as unknown:
            uuids, refusal = [], str(unknown)
        report["gpus"] = gpus_view(uuids, _allocated(node), own, refusal)
    return Look(report, own)


def _allocated(node: Fields) -> Collection[int]:
    return fields.gpu_indexes(node.get("GresUsed", ""))


def gpus_view(
    uuids: Sequence[str], allocated: Collection[int], own: Sequence[Placeholder], refusal: str | None
) -> GpusView:
    held = {index for each in own for index in each.gpus}
    pending = [each for each in own if each.state == "PENDING"]
    return {
        "known": list(uuids),
        "held": [uuid for index, uuid in enumerate(uuids) if index in held],
        "taken": [uuid for index, uuid in enumerate(uuids) if index in allocated and index not in held],
        "pending": len(pending),
        "why_pending": pending[0].reason if pending else "",
        "untidy": any(
            (each.limited and each.gpus) or each.state == "SUSPENDED" or each.reason == "JobHeldUser"
            for each in own
            if each.is_live
        ),
        "refusal": refusal,
    }
