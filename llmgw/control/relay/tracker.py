"""Says which node copies each file from which. No I/O happens here.

The first node to ask is sent to the hub. Every other is sent to a node that has the file or is getting it, and that
serves nobody yet. So the nodes form chains in which each receives one copy and sends one, all at the same time.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from llmgw.protocol.downloads import Outcome


@dataclass
class _File:
    sources: dict[str, str | None] = field(default_factory=dict)  # of each node that is getting it. None: the hub
    complete: set[str] = field(default_factory=set)
    unfit: set[str] = field(default_factory=set)  # they lack the file, or have sent a wrong one
    lost: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # the peers that failed a node

    def downstream(self, node: str) -> set[str]:
        """The node, and all that depend on it."""
        served = defaultdict(list)
        for receiver, source in self.sources.items():
            served[source].append(receiver)
        found = [node]
        for each in found:
            found += served.pop(each, ())
        return set(found)


class Tracker:
    def __init__(self) -> None:
        self._files: defaultdict[str, _File] = defaultdict(_File)

    def refer(
        self, node: str, name: str, outcome: Outcome, up: Collection[str], seeders: Collection[str]
    ) -> str | None:
        """The peer to try next, or None for the hub.

        `outcome` is that of the last referral. Only nodes that are `up` are named. `seeders` report having the file.
        """
        file = self._files[name]
        if (last := file.sources.pop(node, None)) and outcome in ("missing", "wrong"):
            file.unfit.add(last)
        elif last and outcome == "lost":
            file.lost[node].add(last)
        file.unfit.discard(node)
        if outcome == "done":
            file.complete.add(node)
            return None
        file.complete.discard(node)
        load, excluded = Counter(file.sources.values()), file.unfit | file.lost[node] | file.downstream(node)
        having = sorted(file.complete.union(seeders).difference(file.sources))
        peers = (peer for peer in (*having, *file.sources) if peer in up and peer not in excluded)
        file.sources[node] = None if outcome == "alone" else min(peers, key=load.__getitem__, default=None)
        return file.sources[node]
