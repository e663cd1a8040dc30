"""The figures that the exporters publish, and what is said of each."""

from itertools import accumulate
from math import inf
from typing import NamedTuple

from shardpool import Metrics, ThreadPoolMetrics

GAUGES = {
    "live": "Connections that threads own, idle or leased.",
    "idle": "Live connections that are not leased.",
    "parked": "Connections in the reservoir.",
    "waiting": "Callers queued at a limit.",
    "pending": "Callers who wait for a connection, queued or awaiting a dial.",
    "oldest_lease_seconds": "How long the oldest lease has been held.",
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
    "pins": "Leases that an adapter kept between statements.",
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
    "longest_running_seconds": "For how long the oldest running job has run.",
    "longest_queued_seconds": "For how long the oldest queued job has waited.",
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
        limits = "max_size", "max_total", "max_connecting", "budget", "backend"
        return [(limit, getattr(self.metrics, f"waits_at_{limit}")) for limit in limits]

    def backend_states(self) -> list[tuple[str, int]]:
        states = ("healthy", "failing", "full")
        return [(state, int(state == self.metrics.backend)) for state in states]

    def wait_buckets(self) -> list[tuple[str, int]]:
        """For each upper bound, as Prometheus spells it, the waits that were no longer."""
        bounds = ["+Inf" if bound == inf else str(bound) for bound in Metrics.WAIT_BOUNDS]
        return list(zip(bounds, accumulate(self.metrics.wait_counts), strict=True))
