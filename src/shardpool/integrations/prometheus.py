"""A prometheus-client collector. It reads pools when scraped, and adds nothing to a checkout."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shardpool import Metrics, ThreadPoolMetrics
from shardpool.adapters import WorkerGroup

from ._exported import (
    BACKEND,
    BUDGET,
    CAP,
    COUNTERS,
    GAUGES,
    THREAD_COUNTERS,
    THREAD_GAUGES,
    WAITS,
    AnyPool,
    Reading,
    Registry,
    ThreadReading,
)

__all__ = ["PoolCollector"]

_AnyReading = Reading | ThreadReading


class PoolCollector(Collector):
    """Publishes the `Metrics` of pools as `shardpool_*`, with each pool's name in the label `pool`.

    Those of a `ThreadPool` appear as `shardpool_threadpool_*`.

    Register one with a registry, and give it all the pools. It holds them weakly. A pool whose name
    another open pool already has appears as `name#2`.

    Args:
        group: A name that the worker processes of one server share. A scrape of any then gives the
            figures of all, with the label `pid`. It needs Linux, and starts a thread.
    """

    def __init__(self, *pools: AnyPool, group: str | None = None) -> None:
        if not isinstance(group, str | None):
            raise TypeError(f"group must be a string, not {type(group).__name__}")
        self._registry = Registry()
        for pool in pools:
            self.add(pool)
        self._group = WorkerGroup(group, self._answer) if group else None

    def add(self, pool: AnyPool) -> None:
        """Publish one more pool. Adding it again does nothing."""
        self._registry.add(pool)

    def describe(self) -> Iterator[Metric]:
        """The families without samples, by which a registry refuses a second collector."""
        return _families([], [])

    def collect(self) -> Iterator[Metric]:
        """Read each pool once."""
        own = self._read()
        if self._group is None:
            return _families(["pool"], [([each.name], each) for each in own])
        by_pid = {pid: _decode(answer) for pid, answer in self._group.ask_others().items()}
        by_pid[os.getpid()] = own
        series = [([each.name, str(pid)], each) for pid in sorted(by_pid) for each in by_pid[pid]]
        return _families(["pool", "pid"], series)

    def _read(self) -> list[_AnyReading]:
        return [*self._registry.read(), *self._registry.read_thread_pools()]

    def _answer(self) -> bytes:
        return json.dumps([(*each[:-1], asdict(each.metrics)) for each in self._read()]).encode()


def _decode(answer: bytes) -> list[_AnyReading]:
    """In a deploy it may come from another version, or be cut short as its worker ends."""
    try:
        return [_reading(*entry) for entry in json.loads(answer)]
    except ValueError:
        return []


def _reading(name: str, *rest: Any) -> _AnyReading:
    *limits, figures = rest
    kind: Any = Metrics if limits else ThreadPoolMetrics
    metrics = kind(
        **{each.name: figures[each.name] for each in fields(kind) if each.name in figures}
    )
    if not limits:
        return ThreadReading(name, metrics)
    cap, budget = limits
    return Reading(name, cap, budget, metrics)


def _families(names: list[str], series: list[tuple[list[str], _AnyReading]]) -> Iterator[Metric]:
    pools = [(labels, each) for labels, each in series if isinstance(each, Reading)]
    threads = [(labels, each) for labels, each in series if isinstance(each, ThreadReading)]
    for prefix, kind, figures, readings in (
        ("shardpool", GaugeMetricFamily, GAUGES, pools),
        ("shardpool", CounterMetricFamily, COUNTERS, pools),
        ("shardpool_threadpool", GaugeMetricFamily, THREAD_GAUGES, threads),
        ("shardpool_threadpool", CounterMetricFamily, THREAD_COUNTERS, threads),
    ):
        for figure, text in figures.items():
            family = kind(f"{prefix}_{figure}", text, labels=names)
            for labels, reading in readings:
                family.add_metric(labels, getattr(reading.metrics, figure))
            yield family
    yield from _limits_and_waits(names, pools)


def _limits_and_waits(
    names: list[str], series: list[tuple[list[str], Reading]]
) -> Iterator[Metric]:
    cap = GaugeMetricFamily("shardpool_max_connections", CAP, labels=names)
    budget = GaugeMetricFamily("shardpool_budget_limit", BUDGET, labels=names)
    backend = GaugeMetricFamily("shardpool_backend", BACKEND, labels=[*names, "state"])
    waits = CounterMetricFamily("shardpool_waits", WAITS, labels=[*names, "limit"])
    times = HistogramMetricFamily("shardpool_wait_seconds", "Time spent queued.", labels=names)
    for labels, reading in series:
        if reading.max_total is not None:
            cap.add_metric(labels, reading.max_total)
        if reading.budget is not None:
            budget.add_metric(labels, reading.budget)
        for state, value in reading.backend_states():
            backend.add_metric([*labels, state], value)
        for limit, count in reading.waits_by_limit():
            waits.add_metric([*labels, limit], count)
        times.add_metric(labels, reading.wait_buckets(), reading.metrics.wait_seconds)
    yield from (cap, budget, backend, waits, times)
