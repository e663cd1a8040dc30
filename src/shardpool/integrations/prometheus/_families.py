"""Turns readings into prometheus-client's families of metrics."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from .._exporters.figures import (
    BACKEND,
    BUDGET,
    CAP,
    COUNTERS,
    GAUGES,
    THREAD_COUNTERS,
    THREAD_GAUGES,
    WAITS,
    Reading,
    ThreadReading,
)

AnyReading = Reading | ThreadReading


def families(names: list[str], series: list[tuple[list[str], AnyReading]]) -> Iterator[Metric]:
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
