"""A pool's figures in one process, under psycopg_pool's names."""

import math
import time
from collections import Counter
from threading import Lock, get_ident, local

from shardpool import Metrics


class StatsRecorder:
    """Counts what `Metrics` does not. Counting takes no lock, so that threads do not meet here."""

    def __init__(self) -> None:
        # By thread id. Only that thread writes its entry, and one that gets the same id carries on.
        self._by_thread: dict[int, dict[str, float]] = {}
        self._own = local()  # A thread's entry. On 3.13t, to look it up would take the dict's lock.
        self._lock = Lock()
        self._popped = Counter[str]()  # Read and replaced under `_lock`.
        self._failing_since = self._reported_at = math.inf  # Written under `_lock`.

    @property
    def failing_for(self) -> float:
        """For how long every dial has failed."""
        return max(time.monotonic() - self._failing_since, 0)

    def dial_succeeded(self, started: float) -> None:
        self.add("connections_ms", (time.monotonic() - started) * 1000)
        with self._lock:
            self._failing_since = math.inf

    def dial_failed(self, started: float, report_every: float) -> bool:
        """Say whether a report of the outage is due."""
        with self._lock:
            if self._failing_since == math.inf:
                self._failing_since = self._reported_at = started
            if due := (now := time.monotonic()) - self._reported_at >= report_every:
                self._reported_at = now
        return due

    def add(self, counter: str, amount: float = 1) -> None:
        if (counts := getattr(self._own, "counts", None)) is None:
            counts = self._own.counts = self._by_thread.setdefault(get_ident(), {})
        counts[counter] = counts.get(counter, 0) + amount

    def read(self, now: Metrics, least: int, most: int | None, *, pop: bool) -> dict[str, int]:
        """As in psycopg_pool, the counters that are 0 are left out."""
        totals = self._totals(now)
        with self._lock:
            window = totals - self._popped
            if pop:
                self._popped += window
        gauges = {"pool_min": least, "pool_max": most or 0, "pool_size": now.live + now.parked}
        gauges |= {"pool_available": now.idle + now.parked, "requests_waiting": now.pending}
        return gauges | window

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
