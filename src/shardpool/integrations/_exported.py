"""What the exporters share: the figures to publish, and the pools to read them from."""

import threading
import weakref
from itertools import accumulate, count
from math import inf
from typing import Any, Generic, NamedTuple, TypeVar

from shardpool import AsyncPool, Metrics, Pool, ThreadPool, ThreadPoolMetrics

AnyPool = Pool[Any] | AsyncPool[Any] | ThreadPool
P = TypeVar("P", bound=AnyPool)

GAUGES = {
    "live": "Connections that threads own, idle or leased.",
    "idle": "Live connections that are not leased.",
    "parked": "Connections in the reservoir.",
    "waiting": "Callers queued at a limit.",
    "pending": "Callers who wait for a connection, queued or awaiting a dial.",
}
COUNTERS = {
    "created": "Dials that succeeded.",
    "closed": "Connections whose close has finished.",
    "acquires": "Leases handed out.",
    "timeouts": "Acquires that raised PoolTimeout.",
    "timeouts_at_limit": "Acquires that timed out in the queue.",
    "rejected": "Acquires that raised TooManyWaiters.",
    "poisoned": "Connections that came back in an unknown state.",
    "recycle_failures": "Connections that recycle rejected.",
    "reset_failures": "Connections closed because reset raised.",
    "unparked": "Connections that changed threads through the reservoir.",
    "stolen": "Idle connections taken from another thread.",
    "skewed": "Acquires that queued or dialled while another thread had an idle connection.",
    "taken": "Connections given up, by take() or a leak.",
    "leaked": "Leases collected without a release.",
    "connect_failures": "Dials that raised.",
    "refused_as_full": "Dials that the backend refused because it was full.",
    "retries": "Dials begun when the last to end had failed.",
    "outages": "Times that the backend began failing.",
    "outdated": "Times that an error showed the connections to be out of date.",
    "expired_by_age": "Connections retired at max_lifetime.",
    "expired_by_idleness": "Connections retired at idle_timeout.",
    "expired_by_uses": "Connections retired at max_uses.",
    "yielded": "Connections closed for others in the budget, or by resize().",
    "invalidated": "Connections retired by invalidate() or close(), or for the backend's sake.",
}
WAITS = "Acquires that queued, by the limit that they met."
BACKEND = "1 for the state that the backend is in, and 0 for the others."
BUDGET = "The limit of the pool's budget, where it has one."
CAP = "The pool's max_total, where it has one."

THREAD_GAUGES = {
    "queued": "Jobs that have not started.",
    "running": "Functions and coroutines that have started and not ended.",
    "workers": "Workers that have started and not ended.",
    "idle_workers": "Workers whose thread has no function to run.",
    "spare_threads": "Threads that run subtasks in the place of a job that waits.",
    "max_workers": "The thread pool's max_workers.",
}
THREAD_COUNTERS = {
    "submitted": "Jobs accepted.",
    "completed": "Jobs that returned.",
    "failed": "Jobs that raised, or were lost to a failed initializer.",
    "cancelled": "Jobs cancelled.",
    "rejected": "Calls refused, because the queue was full or the pool was shut down or broken.",
}


class ThreadReading(NamedTuple):
    name: str
    metrics: ThreadPoolMetrics


class Reading(NamedTuple):
    name: str
    max_total: int | None
    budget: int | None  # its limit
    metrics: Metrics

    def waits_by_limit(self) -> list[tuple[str, int]]:
        limits: tuple[str, ...] = ("max_size", "max_total", "max_connecting")
        limits += ("budget",) if self.budget else ()
        limits += ("backend",) if self.metrics.waits_at_backend else ()
        return [(limit, getattr(self.metrics, f"waits_at_{limit}")) for limit in limits]

    def backend_states(self) -> list[tuple[str, int]]:
        states = ("healthy", "failing", "full")
        return [(state, int(state == self.metrics.backend)) for state in states]

    def wait_buckets(self) -> list[tuple[str, int]]:
        """For each upper bound, as Prometheus spells it, the waits that were no longer."""
        bounds = ["+Inf" if bound == inf else str(bound) for bound in Metrics.WAIT_BOUNDS]
        return list(zip(bounds, accumulate(self.metrics.wait_counts), strict=True))


class Registry:
    """The pools that one exporter publishes."""

    def __init__(self) -> None:
        self._pools = _Named[Pool[Any] | AsyncPool[Any]]()
        self._thread_pools = _Named[ThreadPool]()

    def add(self, pool: AnyPool) -> None:
        if isinstance(pool, ThreadPool):
            self._thread_pools.add(pool, pool.name)
        elif isinstance(pool, Pool | AsyncPool):
            self._pools.add(pool, pool.config.name)
        else:
            kind = type(pool).__name__
            raise TypeError(f"expected a ThreadPool, a Pool or an AsyncPool, not {kind}")

    def read(self) -> list[Reading]:
        readings = []
        for name, pool in self._pools.living().items():
            budget = None if pool.config.budget is None else pool.config.budget.limit
            readings.append(Reading(name, pool.config.max_total, budget, pool.metrics()))
        return readings

    def read_thread_pools(self) -> list[ThreadReading]:
        pools = self._thread_pools.living()
        return [ThreadReading(name, pool.metrics()) for name, pool in pools.items()]


class _Named(Generic[P]):
    """Pools, held weakly, each under a name that no other has and that it keeps."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[str, weakref.ref[P]] = {}  # replaced whole, under the lock

    def add(self, pool: P, wanted: str) -> None:
        # One lone surrogate, as from a file name, would make a whole export fail to encode.
        name = wanted = wanted.encode(errors="backslashreplace").decode()
        with self._lock:
            living = self.living()
            if pool in living.values():
                return
            numbers = count(2)
            while name in living and not living[name].closed:
                name = f"{wanted}#{next(numbers)}"
            living[name] = pool
            self._pools = {name: weakref.ref(pool) for name, pool in living.items()}

    def living(self) -> dict[str, P]:
        return {name: pool for name, ref in self._pools.items() if (pool := ref()) is not None}
