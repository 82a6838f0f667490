"""What gateways record of their clients' usage, and controllers of the GPUs'. Nodes store it: it is a released format.

A sheet has one writer, a gateway's or a controller's process, and covers one day. Its counts only grow, and a later
copy has a higher `sequence`. So copies may be sent twice or in any order, and a day's usage is the sum of its sheets.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from llmgw.protocol.check import NotRequired


class UsageRow(TypedDict):
    team: str
    key: str  # the API key's name
    model: str  # the entry that answered, with its adapter
    requests: int
    prompt_tokens: int
    completion_tokens: int
    last_used: float


class GpuRow(TypedDict):
    node: str
    use: str  # "serving", "training", "slurm" or "idle"
    model: str  # the model or the job, if there is one
    seconds: float


class Sheet(TypedDict):
    name: str  # the day in UTC and a random part, as in 2027-03-31_5f0c2e91a4b7
    sequence: int
    rows: Sequence[UsageRow]
    in_flight: Mapping[str, int]  # by "key/NAME" and "team/NAME", for those that have a `max_concurrent`
    gpus: NotRequired[Sequence[GpuRow]]


def day_of(name: str) -> str:
    return name.partition("_")[0]
