"""Counts by model and key. They are plain numbers until Prometheus asks, since every request adds to them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from llmgw.gateway.routing import ModelPool

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_LABELS = ["model", "key"]


class Counters:
    def __init__(self) -> None:
        self.requests = self.queued = self.prompt_tokens = self.completion_tokens = self.cached_tokens = 0
        self.errors: Counter[str] = Counter()
        self.firsts, self.first_sum = [0] * (len(_BOUNDS) + 1), 0.0

    def first_token(self, seconds: float) -> None:
        self.firsts[bisect_left(_BOUNDS, seconds)] += 1
        self.first_sum += seconds


class Metrics(Collector):
    def __init__(self, pools: Mapping[str, ModelPool]) -> None:
        self._pools = pools
        self._counters: dict[tuple[str, str], Counters] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, model: str, key: str) -> Counters:
        """Only for names that the config has: a client must not be able to make up labels."""
        return self._counters.get((model, key)) or self._counters.setdefault((model, key), Counters())

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("llmgw_gateway_requests", "Requests, however they ended", labels=_LABELS)
        errors = CounterMetricFamily("llmgw_gateway_errors", "Requests that failed", labels=[*_LABELS, "code"])
        tokens = CounterMetricFamily("llmgw_gateway_tokens", "As engines count them", labels=[*_LABELS, "kind"])
        firsts = HistogramMetricFamily("llmgw_gateway_first_token_seconds", "Of streams, with waiting", labels=_LABELS)
        queued = GaugeMetricFamily("llmgw_gateway_queued", "Requests that wait for a replica", labels=_LABELS)
        for labels, counters in self._counters.items():
            requests.add_metric(labels, counters.requests)
            queued.add_metric(labels, counters.queued)
            for code, number in counters.errors.items():
                errors.add_metric([*labels, code], number)
            for kind in ("prompt", "completion", "cached") if labels[0] else ():
                tokens.add_metric([*labels, kind], getattr(counters, f"{kind}_tokens"))
            if any(counters.firsts):
                buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(counters.firsts), strict=True)
                firsts.add_metric(labels, list(buckets), counters.first_sum)
        yield from (requests, errors, tokens, firsts, queued)
        for name, text, measure in _GAUGES:
            gauge = GaugeMetricFamily(f"llmgw_gateway_{name}", text, labels=["model"])
            for pool in self._pools.values():
                gauge.add_metric([pool.model], measure(pool))
            yield gauge


def _in_flight(pool: ModelPool) -> int:
    return pool.usage.load - pool.queued


def _routes(pool: ModelPool) -> int:
    return len(pool.routes)


_GAUGES = (
    ("in_flight", "Requests that a replica has", _in_flight),
    ("replicas", "Replicas that take requests", _routes),
)
