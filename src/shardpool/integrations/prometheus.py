"""A prometheus-client collector. It reads pools when scraped, and adds nothing to a checkout."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ._exported import BACKEND, CAP, COUNTERS, GAUGES, WAITS, AnyPool, Reading, Registry

__all__ = ["PoolCollector"]


class PoolCollector(Collector):
    """Publishes the `Metrics` of pools as `shardpool_*`, with each pool's name in the label `pool`.

    Register one with a registry, and give it all the pools. It holds them weakly. A pool whose name
    another open pool already has appears as `name#2`.
    """

    def __init__(self, *pools: AnyPool) -> None:
        self._registry = Registry()
        for pool in pools:
            self.add(pool)

    def add(self, pool: AnyPool) -> None:
        """Publish one more pool. Adding it again does nothing."""
        self._registry.add(pool)

    def describe(self) -> Iterator[Metric]:
        """The families without samples, by which a registry refuses a second collector."""
        return _families([])

    def collect(self) -> Iterator[Metric]:
        """Read each pool once."""
        return _families(self._registry.read())


def _families(readings: list[Reading]) -> Iterator[Metric]:
    for kind, figures in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
        for figure, text in figures.items():
            family = kind(f"shardpool_{figure}", text, labels=["pool"])
            for name, _, metrics in readings:
                family.add_metric([name], getattr(metrics, figure))
            yield family

    cap = GaugeMetricFamily("shardpool_max_connections", CAP, labels=["pool"])
    backend = GaugeMetricFamily("shardpool_backend", BACKEND, labels=["pool", "state"])
    waits = CounterMetricFamily("shardpool_waits", WAITS, labels=["pool", "limit"])
    times = HistogramMetricFamily("shardpool_wait_seconds", "Time spent queued.", labels=["pool"])
    for reading in readings:
        if reading.config.max_total is not None:
            cap.add_metric([reading.name], reading.config.max_total)
        for state, value in reading.backend_states():
            backend.add_metric([reading.name, state], value)
        for limit, count in reading.waits_by_limit():
            waits.add_metric([reading.name, limit], count)
        times.add_metric([reading.name], reading.wait_buckets(), reading.metrics.wait_seconds)
    yield from (cap, backend, waits, times)
