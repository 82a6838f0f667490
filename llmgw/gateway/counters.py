"""The counts of one model and API key. They are plain numbers, since every request adds to them."""

from bisect import bisect_left
from collections import Counter
from operator import add

BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram()
        both.counts, both.sum = list(map(add, self.counts, other.counts)), self.sum + other.sum
        return both


class Counters:
    def __init__(self) -> None:
        self.requests = self.queued = self.prompt_tokens = self.completion_tokens = self.cached_tokens = 0
        self.errors: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()  # by the entry that answered instead
        self.upstream_outcomes: Counter[str] = Counter()  # only of an upstream
        self.first_token, self.request, self.queue = Histogram(), Histogram(), Histogram()

    def __add__(self, other: "Counters") -> "Counters":
        both = Counters()
        vars(both).update((name, value + getattr(other, name)) for name, value in vars(self).items())
        return both
