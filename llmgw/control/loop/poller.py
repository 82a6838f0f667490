"""Polls the config's source in a thread of its own, so that a remote that hangs does not block the controller."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llmgw.model.desired import Desired
from llmgw.model.digest import revision
from llmgw.model.errors import LlmgwError
from llmgw.source.origin import Origin

_REMEMBERED = 4
SETTLE_TIME = 0.5


@dataclass(frozen=True)
class Tip:
    """The newest revision that the source has."""

    revision: str | None = None
    desired: Desired | None = None  # None: it is not valid
    fault: str | None = None  # why it is not valid
    fetched_at: float | None = None  # when the last fetch that succeeded began, by the monotonic clock
    fetch_error: str | None = None
    failed_at: float = 0  # when the last fetch that failed began
    rewritten: bool = False  # it does not descend from the tip before it


class ConfigPoller:
    def __init__(self, origin: Origin, cache: Path, interval: float) -> None:
        self.tip = Tip()
        self.on_change: Callable[[], None] = lambda: None
        self.after_fetch: Callable[[], None] = lambda: None
        self.mirror = origin.mirror(cache) if origin.is_git else None
        self._origin, self._cache, self._interval = origin, cache, interval
        self._loaded: dict[str, Desired | None] = {}
        self._woken = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._poll, daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def _poll(self) -> None:
        while True:
            self._woken.clear()
            began = time.monotonic()
            try:
                self.tip = self._settled(began)
            except Exception as error:  # the next poll retries, whatever the error
                why = str(error) if isinstance(error, LlmgwError) else repr(error)
                self.tip = replace(self.tip, fetch_error=why, failed_at=began)
            self.on_change()
            self.after_fetch()
            self._woken.wait(self._interval)

    def _settled(self, began: float) -> Tip:
        """A folder, unlike a commit, can be read half-written. A change to it counts once two reads agree."""
        before, tip = self.tip, self._fetch(began)
        while not self.mirror and (tip.revision, tip.fault) != (before.revision, before.fault):
            time.sleep(SETTLE_TIME)
            before, tip = tip, self._fetch(began)
        return tip

    def _fetch(self, began: float) -> Tip:
        before = self.tip
        commit = self.mirror and self.mirror.fetch(self._origin.ref)
        rewritten = bool(
            commit
            and before.revision
            and commit.sha != before.revision
            and not self.descends(commit.sha, before.revision)
        )
        if self.mirror and commit:
            for sha in {commit.sha, *list(self._loaded)}:
                self.mirror.checkouts.keep(sha)
            if commit.sha == before.revision and before.desired:
                return replace(before, fetched_at=began, fetch_error=None)
        try:
            desired = (
                self._origin.read_commit(self.mirror, commit)
                if self.mirror and commit
                else self._origin.read(self._cache)
            )
        except LlmgwError as error:
            return Tip(commit.sha if commit else None, None, str(error), began, rewritten=rewritten)
        return Tip(revision(desired), desired, None, began, rewritten=rewritten)

    def descends(self, newer: str, older: str) -> bool:
        return bool(self.mirror and self.mirror.descends(newer, older))

    def load(self, wanted: str) -> Desired | None:
        """The config at a revision, or None if it is invalid or missing. A later fetch may bring a missing revision."""
        if wanted not in self._loaded and self.mirror:
            with suppress(LlmgwError):
                self._keep_loaded(wanted, self._origin.read_commit(self.mirror, self.mirror.commit(wanted)))
        return self._loaded.get(wanted)

    def remember(self, desired: Desired) -> None:
        """Stores the last good config, which a restart finds even if the remote is down."""
        self._keep_loaded(revision(desired), desired)
        with suppress(LlmgwError):
            self._origin.remember(self._cache, desired)

    def _keep_loaded(self, name: str, desired: Desired) -> None:
        self._loaded = dict([*self._loaded.items(), (name, desired)][-_REMEMBERED:])

    def last_good(self) -> Desired | None:
        return self._origin.last_good(self._cache)

    def nearest_cluster(self) -> Desired | None:
        """Enough config to reach the nodes. Their cluster state then names the target revision."""
        return self._origin.nearest_cluster(self._cache)
