"""Chooses the target revision: the commit that the controller reconciles the fleet with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmgw.control.loop.poller import ConfigPoller, Tip
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.snapshot import Fetched, Snapshot


@dataclass(frozen=True)
class Target:
    desired: Desired | None  # None: change nothing
    rejected: str | None = None  # why the newest commit is not the target
    awaiting_approval: str | None = None
    blocked: str | None = None


class Verdict(NamedTuple):
    harm: str | None  # why a commit needs approval
    lockout: str | None = None  # why it would leave the controller with no node
    final: bool = True  # if not, nodes that the commit names are still being tried


def with_own_fetch(snapshot: Snapshot, tip: Tip, controlled: bool, blocked: str | None = None) -> Snapshot:
    """For whoever only looks at the fleet. Unless it is `controlled`, nobody keeps the stored `fetched` up to date."""
    stored = snapshot.cluster_state.fetched or Fetched()
    if controlled and snapshot.cluster_state.fetched:
        fetched = replace(stored, error=stored.error or tip.fetch_error)
    elif tip.fetched_at is None or (tip.desired and tip.revision == stored.revision):
        fetched = replace(stored, error=tip.fetch_error)
    else:
        fetched = Fetched(tip.revision, tip.fetch_error, tip.fault)
    fetched = replace(fetched, blocked=blocked or fetched.blocked)
    return replace(snapshot, cluster_state=replace(snapshot.cluster_state, fetched=fetched))


def running_config(poller: ConfigPoller, target_revision: str | None, *known: Desired | None) -> Desired | None:
    """The config of the fleet's target revision, if it is one of those `known` or can be loaded."""
    if not target_revision:
        return None
    same = (desired for desired in known if desired and revision(desired) == target_revision)
    return next(same, None) or poller.load(target_revision)


def choose_target(
    poller: ConfigPoller,
    tip: Tip,
    cluster: str,
    snapshot: Snapshot,
    since: float,
    judge: Callable[[Desired, Snapshot], Verdict],
) -> Target:
    """The newest commit if it may be applied, else the fleet's stored target revision, and never an older one.

    Another controller may have moved on to a commit that this controller lacks. `since` is the last moment at which
    that could have become known: when the lease was taken, or the stored revision changed. Only a fetch that began
    after `since` shows which commit is the newest.
    """
    cluster_state = snapshot.cluster_state
    recorded = cluster_state.attempted and cluster_state.attempted.revision
    rejected, awaiting_approval = tip.fault, None
    if tip.desired and tip.desired.name != cluster:
        rejected = (
            f'it renames the cluster "{cluster}" to "{tip.desired.name}", which would start everything a second time; '
            "to do that, destroy the old one and start the controller with an empty state directory"
        )
    fresh = tip.fetched_at is not None and tip.fetched_at >= since
    if tip.desired and tip.revision and not rejected:
        if tip.revision == recorded:
            return Target(tip.desired)
        if fresh or (recorded and poller.descends(tip.revision, recorded)):
            verdict = judge(tip.desired, snapshot)
            if not verdict.harm and not verdict.lockout:
                return Target(tip.desired)
            if not verdict.final and not recorded:
                return Target(None)
            if verdict.final:
                awaiting_approval, rejected = verdict.harm, None if verdict.harm else verdict.lockout
    earlier = poller.load(recorded) if recorded else poller.last_good() if fresh else None
    if earlier:
        return Target(earlier, rejected, awaiting_approval)
    if not fresh and tip.failed_at < since:
        return Target(None, rejected, awaiting_approval)  # a fetch is under way
    why = (
        f"the fleet's target revision is {recorded}, which this controller does not have"
        if recorded
        else "it has no valid config"
    )
    return Target(
        None, rejected, awaiting_approval, f"the controller changes nothing, and leaves the fleet to others: {why}"
    )
