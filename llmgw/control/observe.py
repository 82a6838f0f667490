"""From agents' reports and the fleet record to a snapshot."""

import time
from dataclasses import fields, replace

from llmgw.agent.claims import node_key
from llmgw.agent.wire import Json
from llmgw.control.fleet import Fleet
from llmgw.control.member import Member
from llmgw.control.record import Record
from llmgw.model.codec import decode, encode
from llmgw.model.plan import Forget, Start
from llmgw.model.slurm import Attempt, SeenSlurm
from llmgw.model.snapshot import Card, Cause, Replica, SeenNode, Snapshot, State
from llmgw.model.training import Trainer
from llmgw.model.words import iso

RENEWED_AFTER = 300.0  # a sighting that shows nothing new
_TIMES = ("since", "started_at", "ready_at")
_FIELDS = frozenset(field.name for field in fields(Replica))


class Observer:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.record = fleet, Record(fleet)
        self.attentive_since = 0.0  # before this, no silence counts

    def snapshot(self, *, leave_sightings: bool = True) -> Snapshot:
        """Of the latest reports. It also leaves the sightings, and who was missed, with the keepers."""
        self.record.read()
        now = round(time.time(), 3)
        members = dict(self.fleet.members)
        names = {*members, *(key[5:] for key in self.record.entries if key.startswith("node/"))}
        known = {node_key(self.fleet.desired.name, name) for name in names}
        seen = {name: _seen(member, now, known) for name, member in members.items() if member.reachable}
        for node in seen.values():
            self._note_sighting(node)
        for key, refused in self.record.under("refused"):
            host = seen.get(key.partition("/")[0])
            if host and all(replica.id != refused["id"] for replica in host.replicas):
                seen[host.name] = replace(host, replicas=(*host.replicas, decode(Replica, refused)))
        missed = [self._missed(member, now) for name, member in members.items() if name not in seen]
        if leave_sightings:
            self.record.write()
        nodes = sorted([*seen.values(), *missed, *self._left_behind(seen)], key=lambda node: node.name)
        return Snapshot(cluster=self.fleet.desired.name, taken_at=now, nodes=tuple(nodes), record=self.record.view())

    def _note_sighting(self, node: SeenNode) -> None:
        brief = replace(
            node,
            gpus=tuple(replace(card, foreign_mib=0, foreign_processes=()) for card in node.gpus),
            replicas=tuple(replace(r, message="") if r.live else r for r in node.replicas),
            trainers=tuple(replace(t, message="", training=None) if t.live else t for t in node.trainers),
            weights=(),
            slurm=_lasting(node.slurm),
        )
        key, sighting = f"node/{node.name}", encode(brief)
        before, rank = self.record.get(key) or {}, self.record.entries.get(key, {"rank": [0]})["rank"][0]
        missed = self.record.entries.get(f"silence/{node.name}", {"rank": [None]})["rank"][0] == rank
        if missed or time.time() > rank + RENEWED_AFTER or {**before, "last_seen": sighting["last_seen"]} != sighting:
            # One with replicas is kept for good, so that a node that leaves the config is not forgotten in silence.
            self.record.put(key, sighting, lasting=bool(node.occupants))

    def note_refusal(self, step: Start, message: str) -> None:
        """A node that will not take a start has no record of it, yet the next try should back off and go elsewhere."""
        kept = {
            key: getattr(step, key)
            for key in ("model", "profile", "gpus", "digest", "definition", "attempt", "crashes")
        }
        failed = Replica(
            step.replica, state=State.FAILED, since=round(time.time(), 3), message=message, cause=Cause.DOWNLOAD, **kept
        )
        self.record.put(f"refused/{step.node}/{step.replica}", encode(failed))

    def forget_refusal(self, record: Forget) -> None:
        if self.record.get(key := f"refused/{record.node}/{record.replica}"):
            self.record.put(key, None)

    def _last_seen(self, name: str) -> SeenNode:
        sighting = self.record.get(f"node/{name}")
        return replace(decode(SeenNode, sighting) if sighting else SeenNode(name), reachable=False)

    def _missed(self, member: Member, now: float) -> SeenNode:
        """Silence counts from when a controller first missed the node, since nobody may have looked before that."""
        sighting = self.record.entries.get(f"node/{member.name}", {"rank": [0]})["rank"][0]
        self.record.put(f"silence/{member.name}", now, [sighting, -now])
        silent_since = max(self.record.get(f"silence/{member.name}"), round(self.attentive_since, 3))
        return replace(self._last_seen(member.name), silent_since=silent_since, error=member.error)

    def _left_behind(self, seen: dict[str, SeenNode]) -> list[SeenNode]:
        """Nodes that left the config with replicas on them, other than by being renamed."""
        gone = [self._last_seen(name) for name, _ in self.record.under("node") if name not in self.fleet.members]
        ids = {replica.id for node in seen.values() for replica in node.replicas} if gone else set()
        for node in gone:
            if any(replica.id in ids and replica.parts == 1 for replica in node.replicas):
                self.record.put(f"node/{node.name}", None)
        return [node for node in gone if self.record.get(f"node/{node.name}") and node.occupants]


def _seen(member: Member, now: float, known: set[str]) -> SeenNode:
    report, skew = member.report, member.skew
    # While it only downloads for a replica that is to come, a record holds no card. Its failure does count.
    replicas = [
        _replica(view, skew) for view in report["replicas"] if not view["prepare_only"] or view["state"] == "failed"
    ]
    return SeenNode(
        name=member.name,
        last_seen=now,
        cpus=report["cpus"],
        memory_mib=report["memory_mib"],
        gpus=tuple(decode(Card, card) for card in report["gpus"]),
        replicas=tuple(replica for replica in replicas if replica.state is not State.STOPPED),
        standby=tuple(replica for replica in replicas if replica.state is State.STOPPED),
        weights=tuple(report["weights"]),
        strays=tuple(sorted({user for key, user in report.get("neighbours", {}).items() if key not in known})),
        arch=report["arch"],
        cuda=report.get("cuda"),
        driver_error=report.get("driver_error"),
        draining_since=report["draining_since"] and round(report["draining_since"] + skew, 3),
        address=member.link.address if member.link and member.link.address != member.node.host else None,
        trainers=tuple(decode(Trainer, _timed(view, skew)) for view in report["trainers"]),
        shelf=tuple(report["shelf"]),
        slurm=decode(SeenSlurm, _timed(report["slurm"], skew)) if report["slurm"] else None,
    )


def _timed(data: Json, skew: float) -> Json:
    """A reservation's start is the controller's own time."""

    def value(key: str, item: object) -> object:
        if isinstance(item, int | float) and (
            key in ("at", "since", "jobs_end", "reserved_from") or key.endswith("_at")
        ):
            return iso(item if key == "reserved_from" else item + skew)
        return _timed(item, skew) if isinstance(item, dict) else item

    return {key: value(key, item) for key, item in data.items()}


def _lasting(slurm: SeenSlurm | None) -> SeenSlurm | None:
    """What is still true of a node that has fallen silent."""
    if not slurm or not slurm.setup:
        return None
    return SeenSlurm(slurm.hardware, slurm.hostname, containers=slurm.containers, setup=replace(slurm.setup, listed=()))


def _replica(view: Json, skew: float) -> Replica:
    values = {key: value for key, value in view.items() if key in _FIELDS and value is not None}
    values |= {key: round(values[key] + skew, 3) for key in _TIMES if key in values}
    values |= {"gpus": tuple(view["gpus"]), "state": State(view["state"]), "cause": Cause(view["cause"] or "engine")}
    if "refused" in values:
        values["refused"] = decode(Attempt, _timed(values["refused"], skew))
    return Replica(**values)
