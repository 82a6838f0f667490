"""The gateway's own metrics, as Prometheus collects them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from llmgw.gateway.call import Record
from llmgw.gateway.counters import BUCKETS, Counters
from llmgw.gateway.pool import ModelPool

_LABELS = ["model", "key"]
_HISTOGRAMS = {
    "first_token": "Time to the first token of a stream, including time in the queue",
    "request": "Time to the end of an answer",
    "queue": "Time that an answered request waited for a replica",
}


@dataclass
class Reading:
    """The metrics of one worker, or the sum of several."""

    counters: dict[tuple[str, str], Counters] = field(default_factory=dict)
    in_flight: dict[str, int] = field(default_factory=dict)  # these two are by model
    replicas: dict[str, int] = field(default_factory=dict)
    process: list[Metric] = field(default_factory=list)  # a sum has the first's

    def __add__(self, other: "Reading") -> "Reading":
        counters, in_flight = dict(self.counters), Counter(self.in_flight)
        for labels, theirs in other.counters.items():
            counters[labels] = counters[labels] + theirs if labels in counters else theirs
        in_flight.update(other.in_flight)
        return Reading(counters, in_flight, other.replicas | self.replicas, self.process)

    def ended(self) -> "Reading":
        """What remains of it when its worker is gone. A sum that fell would look to Prometheus like a restart."""
        for counters in self.counters.values():
            counters.queued = 0
        return Reading(self.counters)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("llmgw_gateway_requests", "Requests, however they ended", labels=_LABELS)
        errors = CounterMetricFamily("llmgw_gateway_errors", "Requests that failed", labels=[*_LABELS, "code"])
        tokens = CounterMetricFamily("llmgw_gateway_tokens", "Tokens, as engines count them", labels=[*_LABELS, "kind"])
        queued = GaugeMetricFamily("llmgw_gateway_queued", "Requests that wait for a replica", labels=_LABELS)
        fallbacks = CounterMetricFamily(
            "llmgw_gateway_fallbacks", "Requests that a fallback answered", labels=[*_LABELS, "served_by"]
        )
        upstream = CounterMetricFamily(
            "llmgw_gateway_upstream_requests", "Requests for an outside server", labels=["upstream", "key", "outcome"]
        )
        for labels, counters in self.counters.items():
            requests.add_metric(labels, counters.requests)
            queued.add_metric(labels, counters.queued)
            counted = (errors, counters.errors), (fallbacks, counters.fallbacks), (upstream, counters.upstream_outcomes)
            for family, counts in counted:
                for label, number in counts.items():
                    family.add_metric([*labels, label], number)
            if labels[0]:  # the request named a model
                for kind in ("prompt", "completion", "cached"):
                    tokens.add_metric([*labels, kind], getattr(counters, f"{kind}_tokens"))
        yield from (requests, errors, tokens, queued, fallbacks, upstream)
        yield from map(self._histogram, _HISTOGRAMS)
        yield _by_model("in_flight", "Requests that replicas are working on", self.in_flight)
        yield _by_model("replicas", "Replicas that take requests", self.replicas)
        yield from self.process

    def _histogram(self, name: str) -> Metric:
        family = HistogramMetricFamily(f"llmgw_gateway_{name}_seconds", _HISTOGRAMS[name], labels=_LABELS)
        for labels, counters in self.counters.items():
            if any((histogram := getattr(counters, name)).counts):
                buckets = zip([*map(str, BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True)
                family.add_metric(labels, list(buckets), histogram.sum)
        return family


def _by_model(name: str, text: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(f"llmgw_gateway_{name}", text, labels=["model"])
    for model, value in values.items():
        gauge.add_metric([model], value)
    return gauge


class Metrics:
    def __init__(self, pools: Mapping[str, ModelPool]) -> None:
        self._pools, self._process = pools, ProcessCollector(registry=None)
        self._counters: dict[tuple[str, str], Counters] = {}

    def of(self, model: str, key: str) -> Counters:
        """Only for names that the config has: a client must not be able to make up labels."""
        return self._counters.get((model, key)) or self._counters.setdefault((model, key), Counters())

    def count(self, record: Record) -> None:
        """A request counts for the entry that it asked for, and its answer for the entry that gave it."""
        key = record.key.name if record.key else ""
        asked = self.of(record.model, key)
        asked.requests += 1
        if record.code:
            asked.errors[record.code] += 1
        if record.served_by:
            served, tokens = self.of(record.served_by, key), record.tokens
            served.prompt_tokens += tokens.prompt
            served.completion_tokens += tokens.completion
            served.cached_tokens += tokens.cached
            served.request.observe(monotonic() - record.began)
            served.queue.observe(record.queued_for)
            if record.first_token_after is not None:
                served.first_token.observe(record.first_token_after)

    def reading(self) -> Reading:
        pools = self._pools.values()
        in_flight = {pool.model: pool.usage.load - pool.queued for pool in pools}
        replicas = {pool.model: len(pool.routes) for pool in pools}
        return Reading(dict(self._counters), in_flight, replicas, list(self._process.collect()))
