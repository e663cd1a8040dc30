"""A pool's figures under psycopg_pool's names."""

import threading

from shardpool import Metrics


def gauges(now: Metrics) -> dict[str, int]:
    return {
        "pool_size": now.live,
        "pool_available": now.idle,
        "requests_waiting": now.pending,
    }


def counters(window: Metrics) -> dict[str, int]:
    """As in psycopg_pool, those that are 0 are left out."""
    counts = {
        "requests_num": window.acquires + window.timeouts + window.rejected,
        "requests_queued": window.waits,
        "requests_wait_ms": int(window.wait_seconds * 1000),
        "requests_errors": window.timeouts + window.rejected,
        "returns_bad": window.poisoned + window.reset_failures,
        "connections_num": window.created + window.connect_failures,
        "connections_errors": window.connect_failures,
        "connections_lost": window.recycle_failures,
    }
    return {name: count for name, count in counts.items() if count}


class LastPop:
    """The reading from which the counters start."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reading = Metrics()  # Read and replaced under `lock`.
