"""Which config the loop goes by."""

from dataclasses import dataclass

from llmgw.control.loop.feed import Feed, Tip
from llmgw.model.desired import Desired
from llmgw.model.snapshot import Snapshot
from llmgw.planner.massstop import mass_stop


@dataclass(frozen=True)
class Choice:
    desired: Desired | None  # None: change nothing
    rejected: str | None = None  # why the tip is not it
    held: str | None = None
    standstill: str | None = None


def choose(feed: Feed, tip: Tip, cluster: str, snapshot: Snapshot, since: float, allow_mass_stop: bool) -> Choice:
    """The tip if it may be applied, else what the fleet last went by, and never anything older than that.

    Another controller may have gone on to a commit that this one lacks. `since` is the last moment at which that could
    have become known: when the lease was taken, or the record changed. Only a fetch begun later settles the question.
    """
    record = snapshot.record
    recorded = record.attempted and record.attempted.revision
    rejected, held = tip.fault, None
    if tip.desired and tip.desired.name != cluster:
        rejected = (
            f'it renames the cluster "{cluster}" to "{tip.desired.name}", which would start everything a second time; '
            "to do that, destroy the old one and start the loop with an empty store"
        )
    fresh = tip.fetched_at is not None and tip.fetched_at >= since
    if tip.desired and tip.revision and not rejected:
        if tip.revision == recorded:
            return Choice(tip.desired)
        if fresh or (recorded and feed.descends(tip.revision, recorded)):
            judged = record.fetched and record.fetched.revision == tip.revision and record.fetched.held
            held = (
                None
                if allow_mass_stop or tip.revision in record.approved
                else judged or mass_stop(tip.desired, snapshot)
            )
            if not held:
                return Choice(tip.desired)
    earlier = feed.load(recorded) if recorded else feed.last_good() if fresh else None
    if earlier:
        return Choice(earlier, rejected, held)
    if not fresh and tip.failed_at < since:
        return Choice(None, rejected, held)  # a fetch is under way
    why = (
        f"the fleet last went by {recorded}, which this controller does not have"
        if recorded
        else "it has no config to go by"
    )
    return Choice(None, rejected, held, f"the loop changes nothing, and leaves the fleet to others: {why}")
