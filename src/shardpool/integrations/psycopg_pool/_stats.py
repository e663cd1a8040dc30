"""A pool's figures in one process, under psycopg_pool's names."""

from collections import Counter
from threading import Lock, get_ident, local

from shardpool import Metrics


class Stats:
    """Counts what `Metrics` does not. Counting takes no lock, so that threads do not meet here."""

    def __init__(self) -> None:
        # By thread id. Only that thread writes its entry, and one that gets the same id carries on.
        self._by_thread: dict[int, dict[str, float]] = {}
        self._own = local()  # A thread's entry. On 3.13t, to look it up would take the dict's lock.
        self._lock = Lock()
        self._popped = Counter[str]()  # Read and replaced under `_lock`.

    def add(self, counter: str, amount: float = 1) -> None:
        if (counts := getattr(self._own, "counts", None)) is None:
            counts = self._own.counts = self._by_thread.setdefault(get_ident(), {})
        counts[counter] = counts.get(counter, 0) + amount

    def read(self, now: Metrics, *, pop: bool) -> dict[str, int]:
        """As in psycopg_pool, the counters that are 0 are left out."""
        totals = self._totals(now)
        with self._lock:
            window = totals - self._popped
            if pop:
                self._popped += window
        gauges = {"pool_size": now.live, "pool_available": now.idle}
        return gauges | {"requests_waiting": now.pending, **window}

    def _totals(self, now: Metrics) -> Counter[str]:
        totals = Counter(
            requests_queued=now.waits,
            requests_wait_ms=int(now.wait_seconds * 1000),
            returns_bad=now.poisoned + now.reset_failures,
            connections_num=now.created + now.connect_failures,
            connections_errors=now.connect_failures,
            connections_lost=now.recycle_failures,
        )
        for counts in self._by_thread.copy().values():
            totals.update({counter: int(amount) for counter, amount in counts.copy().items()})
        return totals
