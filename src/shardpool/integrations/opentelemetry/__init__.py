"""OpenTelemetry instruments. They read pools when collected, and add nothing to a checkout.

The conventions' `db.client.connection.wait_time` is a histogram of every acquire, and the API can
fill a histogram only one value at a time. Rather than invent values, we publish the pool's own
buckets as counters, under a name of ours.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from opentelemetry.metrics import (
    CallbackOptions,
    Meter,
    MeterProvider,
    Observation,
    get_meter_provider,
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
)
from .._exporters.registry import Registry

__all__ = ["instrument"]

_Points = Iterable[tuple[float, dict[str, str]]]
_Measure = Callable[[Reading], _Points]

# A meter keeps only the first instrument of a name, so later pools must join the first's registry.
_lock = threading.Lock()
_registries: WeakKeyDictionary[MeterProvider, Registry] = WeakKeyDictionary()  # under the lock
# Shared by the global provider and the proxy that stands in until it is set, and then passes its
# instruments on.
_global_registry = Registry()


def instrument(*pools: object, meter_provider: MeterProvider | None = None) -> None:
    """Publish pools through `meter_provider`, or the global one. Call it again to add more.

    It takes what `PoolCollector` does, such as a pool, a SQLAlchemy engine or a Django alias.
    Pools are held weakly. One whose name another open pool already has appears as `name#2`.
    """
    provider = meter_provider or get_meter_provider()
    with _lock:
        if (registry := _registries.get(provider)) is None:
            registry = _global_registry if provider is get_meter_provider() else Registry()
            if registry not in _registries.values():
                _create_instruments(provider.get_meter("shardpool"), registry)
            _registries[provider] = registry
    for pool in pools:
        registry.add(pool)


def _create_instruments(meter: Meter, registry: Registry) -> None:
    def level(name: str, measure: _Measure, unit: str, text: str) -> None:
        _level(meter, name)(name, [partial(_observe, registry, measure)], unit, text)

    def total(name: str, measure: _Measure, unit: str, text: str) -> None:
        meter.create_observable_counter(name, [partial(_observe, registry, measure)], unit, text)

    db = "db.client.connection"
    level(f"{db}.count", _by_state, "{connection}", "Open connections, by state.")
    level(f"{db}.limit", _cap, "{connection}", CAP)
    level(f"{db}.pending_requests", _figure("pending"), "{request}", GAUGES["pending"])
    total(f"{db}.timeouts", _figure("timeouts"), "{timeout}", COUNTERS["timeouts"])

    level("shardpool.waiting", _figure("waiting"), "{request}", GAUGES["waiting"])
    level("shardpool.parked", _figure("parked"), "{connection}", GAUGES["parked"])
    oldest = "oldest_lease_seconds"
    level(f"shardpool.{oldest}", _figure(oldest), "s", GAUGES[oldest])
    level("shardpool.budget.limit", _budget, "{connection}", BUDGET)
    level("shardpool.backend", _backend, "", BACKEND)
    for figure, text in COUNTERS.items():
        if figure != "timeouts":
            total(f"shardpool.{figure}", _figure(figure), "", text)
    total("shardpool.waits", _waits, "{wait}", WAITS)
    total("shardpool.wait_time.bucket", _buckets, "{wait}", "Waits of at most `le` seconds.")
    total("shardpool.wait_time.sum", _figure("wait_seconds"), "s", "Time spent queued.")

    for figure, text in (THREAD_GAUGES | THREAD_COUNTERS).items():
        counts = figure in THREAD_COUNTERS
        create = meter.create_observable_counter if counts else _level(meter, figure)
        callback = partial(_observe_thread_pools, registry, figure)
        create(f"shardpool.threadpool.{figure}", [callback], "", text)


def _level(meter: Meter, name: str) -> Callable[..., object]:
    """Counts may be added up across pools, and ages may not."""
    if name.endswith("_seconds"):
        return meter.create_observable_gauge
    return meter.create_observable_up_down_counter


def _observe_thread_pools(
    registry: Registry, figure: str, _: CallbackOptions
) -> Iterator[Observation]:
    for name, metrics in registry.read_thread_pools():
        yield Observation(getattr(metrics, figure), {"shardpool.threadpool.name": name})


def _observe(registry: Registry, measure: _Measure, _: CallbackOptions) -> Iterator[Observation]:
    for reading in registry.read():
        for value, attributes in measure(reading):
            yield Observation(value, {"db.client.connection.pool.name": reading.name, **attributes})


def _figure(name: str) -> _Measure:
    return lambda reading: [(getattr(reading.metrics, name), {})]


def _by_state(reading: Reading) -> _Points:
    metrics, state = reading.metrics, "db.client.connection.state"
    yield metrics.idle + metrics.parked, {state: "idle"}
    yield max(metrics.live - metrics.idle, 0), {state: "used"}  # gauges may disagree for a moment


def _cap(reading: Reading) -> _Points:
    if reading.max_total is not None:
        yield reading.max_total, {}


def _budget(reading: Reading) -> _Points:
    if reading.budget is not None:
        yield reading.budget, {}


def _backend(reading: Reading) -> _Points:
    return [(value, {"state": state}) for state, value in reading.backend_states()]


def _waits(reading: Reading) -> _Points:
    return [(waits, {"limit": limit}) for limit, waits in reading.waits_by_limit()]


def _buckets(reading: Reading) -> _Points:
    return [(waits, {"le": bound}) for bound, waits in reading.wait_buckets()]
