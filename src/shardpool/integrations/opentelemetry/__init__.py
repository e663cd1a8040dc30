"""OpenTelemetry instruments. They read pools when collected, and add nothing to a checkout.

The conventions' `db.client.connection.wait_time` is a histogram of every acquire, and the API can
fill a histogram only one value at a time. Rather than invent values, we publish the pool's own
buckets as counters, under a name of ours.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import (
    CallbackOptions,
    Meter,
    MeterProvider,
    Observation,
    get_meter_provider,
)

from shardpool import ThreadPool

from .._exporters.figures import COUNTERS, GAUGES, Points, figures_of
from .._exporters.registry import ExportedPools

__all__ = ["instrument"]

_DB = "db.client.connection"
_TEXTS = {
    **{figure: text for figure, text in (GAUGES | COUNTERS).items() if figure != "idle"},
    "live": "Open connections, by state.",
    "wait_seconds_bucket": "Waits of at most `le` seconds.",
    "wait_seconds_sum": "Time spent queued.",
}
_NAMES_AND_UNITS = {
    "live": (f"{_DB}.count", "{connection}"),
    "max_connections": (f"{_DB}.limit", "{connection}"),
    "pending": (f"{_DB}.pending_requests", "{request}"),
    "timeouts": (f"{_DB}.timeouts", "{timeout}"),
    "waiting": ("shardpool.waiting", "{request}"),
    "parked": ("shardpool.parked", "{connection}"),
    "oldest_lease_seconds": ("shardpool.oldest_lease_seconds", "s"),
    "budget_limit": ("shardpool.budget.limit", "{connection}"),
    "waits": ("shardpool.waits", "{wait}"),
    "wait_seconds_bucket": ("shardpool.wait_time.bucket", "{wait}"),
    "wait_seconds_sum": ("shardpool.wait_time.sum", "s"),
}

# A meter keeps only the first instrument of a name, so later pools must join the first's registry.
_lock = threading.Lock()
_registries: WeakKeyDictionary[MeterProvider, ExportedPools] = WeakKeyDictionary()  # under the lock
# Shared by the global provider and the proxy that stands in until it is set, and then passes its
# instruments on.
_global_registry = ExportedPools()


def instrument(*pools: object, meter_provider: MeterProvider | None = None) -> None:
    """Publish pools through `meter_provider`, or the global one. Call it again to add more.

    It takes what `PoolCollector` does, such as a pool, a SQLAlchemy engine or a Django alias.
    Pools are held weakly. One whose name another open pool already has appears as `name#2`.
    """
    provider = meter_provider or get_meter_provider()
    with _lock:
        if (registry := _registries.get(provider)) is None:
            registry = _global_registry if provider is get_meter_provider() else ExportedPools()
            if registry not in _registries.values():
                _create_instruments(provider.get_meter("shardpool"), registry)
            _registries[provider] = registry
    for pool in pools:
        registry.add(pool)


def _create_instruments(meter: Meter, registry: ExportedPools) -> None:
    for figure, text in _TEXTS.items():
        usual = f"shardpool.{figure}".replace("threadpool_", "threadpool."), ""
        name, unit = _NAMES_AND_UNITS.get(figure, usual)
        create: Callable[..., object] = meter.create_observable_counter
        if figure.endswith("_seconds"):  # Counts may be added up across pools, and ages may not.
            create = meter.create_observable_gauge
        elif figure in GAUGES:
            create = meter.create_observable_up_down_counter
        create(name, [partial(_observe, registry, figure)], unit, text)


def _observe(registry: ExportedPools, figure: str, _: CallbackOptions) -> Iterator[Observation]:
    of_threads = figure.startswith("threadpool_")
    label = "shardpool.threadpool.name" if of_threads else f"{_DB}.pool.name"
    for name, pool in registry.named():
        if isinstance(pool, ThreadPool) == of_threads:
            points = _by_state(pool.metrics()) if figure == "live" else figures_of(pool)[figure]
            yield from (Observation(value, {label: name} | own) for value, own in points)


def _by_state(now: Any) -> Points:
    used = max(now.live - now.idle, 0)  # Gauges may disagree for a moment.
    return [(now.idle + now.parked, {f"{_DB}.state": "idle"}), (used, {f"{_DB}.state": "used"})]
