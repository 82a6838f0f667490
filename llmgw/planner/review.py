"""Adds what only a plan's reviewer needs: the changes that start nothing, and the downloads.

The controller has no reviewer, so its many plans do without.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from llmgw.model.changes import ADDED, REMOVED, Change, differences
from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.plan import Plan
from llmgw.model.settings import config_settings, defaults
from llmgw.model.snapshot import SETTINGS_FORMAT, ClusterState, RecordedSettings, Snapshot
from llmgw.model.source import hub_source
from llmgw.model.steps.base import Step
from llmgw.model.steps.replicas import Start
from llmgw.model.text import short


def with_fetches(plan: Plan, desired: Desired, snapshot: Snapshot) -> Plan:
    """A download that several starts on one node share counts for the first."""
    counted: dict[str, set[str]] = defaultdict(set)

    def noted(step: Step) -> Step:
        if not isinstance(step, Start) or step.restored:
            return step
        profile = desired.model_named[step.model].profile(step.profile)
        named = [*(profile.sources if profile else ()), *(adapter.source or "" for adapter in step.adapters.values())]
        seen = snapshot.node_named[step.node]
        lacking = set(filter(hub_source, named)).difference(seen.weights, seen.pinned_weights, counted[step.node])
        if not lacking:
            return step
        counted[step.node] |= lacking
        sizes = [desired.download_bytes.get(source, 0) for source in lacking]
        return replace(step, fetches=tuple(sorted(lacking)), fetch_bytes=sum(sizes) if all(sizes) else None)

    return replace(plan, steps=tuple(map(noted, plan.steps)))


def with_changes(plan: Plan, desired: Desired, cluster_state: ClusterState) -> Plan:
    """Compares with the fleet's target revision, and leaves out what the plan's steps show already."""
    target, recorded = cluster_state.attempted, cluster_state.settings
    running = target.revision if target else recorded and recorded.revision
    if not running or running == revision(desired):
        return plan
    if not recorded or (recorded.revision, recorded.format) != (running, SETTINGS_FORMAT):
        note = (
            f"may differ from {short(running)}, as in API keys, aliases or policy: "
            "the release that applied that revision did not record its settings"
        )
        return replace(plan, changes=(Change(kind="config", note=note),))
    shown: dict[object, set[str]] = defaultdict(set)
    for step in plan.steps:
        shown[step.owner(desired.aliased)].update(change.field for change in step.changed)
    changes = (change for change in _changes(recorded, config_settings(desired)) if not _is_shown(change, shown))
    return replace(plan, changes=tuple(changes))


def _changes(old: RecordedSettings, new: RecordedSettings) -> Iterator[Change]:
    for subject in sorted(old.subjects.keys() | new.subjects.keys()):
        kind, _, name = subject.partition("/")
        before, after = old.subjects.get(subject), new.subjects.get(subject)
        if before is None or after is None:
            yield Change(kind=kind, name=name, note=ADDED if before is None else REMOVED)
            if kind in ("api_key", "team", "upstream") and after:  # what it may do, or where it leads, needs review
                yield from differences({}, {**defaults(kind), **after, "hash": None}, kind, name)
        elif before != after:
            yield from differences({**defaults(kind), **before}, {**defaults(kind), **after}, kind, name)


def _is_shown(change: Change, shown: dict[object, set[str]]) -> bool:
    fields = shown.get((change.kind, change.name))
    if fields is None or not change.field:
        return fields is not None
    return change.field.startswith("profiles.") and any(change.field.endswith(f".{field}") for field in fields if field)
