"""Moves times between clocks. No two machines' clocks are taken to agree, and a wall clock may jump at any moment."""

import time

SKEW_TOLERATED = 2.0  # below this, times are left as they are
_MAX_DRIFT = 0.001  # between two machines' clocks, in seconds per second. NTP slews by at most half of that


class Offset:
    """A difference between two clocks, without the jitter of measuring it, which would look like a change."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def follow(self, measured: float) -> float:
        if abs(measured - self._seconds) > SKEW_TOLERATED:
            self._seconds = measured
        return self._seconds


class NodeClock:
    """A node's clock, which never jumps, in terms of this machine's wall clock, which may."""

    def __init__(self, now: float) -> None:
        self._measured_at = time.monotonic()
        self._behind = self._measured_at - now  # this machine's monotonic clock
        self._skew = Offset()

    def heard(self, now: float) -> None:
        """A delayed message makes the node's clock seem slower. That is believed only as far as clocks drift."""
        before, self._measured_at = self._measured_at, time.monotonic()
        self._behind = min(self._measured_at - now, self._behind + _MAX_DRIFT * (self._measured_at - before))

    @property
    def skew(self) -> float:
        """What to add to the node's times."""
        return self._skew.follow(time.time() - time.monotonic() + self._behind)
