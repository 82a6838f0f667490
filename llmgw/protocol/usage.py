"""What gateways record of their clients' usage. Nodes store it, so it is a released format.

A sheet has one writer, a gateway's process, and covers one day. Its counts only grow, and a later copy has a higher
`sequence`. So copies may be sent twice or in any order, and the usage of a day is the sum of its sheets.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict


class UsageRow(TypedDict):
    team: str
    key: str  # the API key's name
    model: str  # the entry that answered, with its adapter
    requests: int
    prompt_tokens: int
    completion_tokens: int
    last_used: float


class Sheet(TypedDict):
    name: str  # the day in UTC and a random part, as in 2027-03-31_5f0c2e91a4b7
    sequence: int
    rows: Sequence[UsageRow]
    in_flight: Mapping[str, int]  # by "key/NAME" and "team/NAME", for those that have a `max_concurrent`


def day_of(name: str) -> str:
    return name.partition("_")[0]
