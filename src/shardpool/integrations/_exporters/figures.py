"""The figures that the exporters publish, and what is said of each."""

from dataclasses import fields
from itertools import accumulate
from math import inf
from typing import Any

from shardpool import Metrics, ThreadPool

Points = list[tuple[float, dict[str, str]]]
"""The values of one figure, each with the labels that tell it from the others."""

GAUGES = {
    "live": "Connections that threads own, idle or leased.",
    "idle": "Live connections that are not leased.",
    "parked": "Connections in the reservoir.",
    "waiting": "Callers queued at a limit.",
    "pending": "Callers who wait for a connection, queued or awaiting a dial.",
    "oldest_lease_seconds": "How long the oldest lease has been held.",
    "max_connections": "The pool's max_total, where it has one.",
    "budget_limit": "The limit of the pool's budget, where it has one.",
    "backend": "1 for the state that the backend is in, and 0 for the others.",
    "threadpool_queued": "Jobs that have not started.",
    "threadpool_running": "Functions and coroutines that have started and not ended.",
    "threadpool_workers": "Workers that have started and not ended.",
    "threadpool_idle_workers": "Workers whose thread has no function to run.",
    "threadpool_spare_threads": "Threads that run subtasks in the place of a job that waits.",
    "threadpool_max_workers": "The thread pool's max_workers.",
    "threadpool_longest_running_seconds": "For how long the oldest running job has run.",
    "threadpool_longest_queued_seconds": "For how long the oldest queued job has waited.",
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
    "waits": "Acquires that queued, by the limit that they met.",
    "threadpool_submitted": "Jobs accepted.",
    "threadpool_completed": "Jobs that returned.",
    "threadpool_failed": "Jobs that raised, or were lost to a failed initializer.",
    "threadpool_cancelled": "Jobs cancelled.",
    "threadpool_rejected": "Calls refused: the queue was full, or the pool shut down or broken.",
}

_LIMITS = [f.name.removeprefix("waits_at_") for f in fields(Metrics) if "waits_at_" in f.name]
_STATES = "healthy", "failing", "full"


def figures_of(pool: Any) -> dict[str, Points]:
    """Read a pool once. `wait_seconds_*` are a histogram's parts, as Prometheus spells them."""
    now, prefix = pool.metrics(), "threadpool_" if isinstance(pool, ThreadPool) else ""
    figures: dict[str, Points] = {
        prefix + each.name: [(getattr(now, each.name), {})] for each in fields(now)
    }
    if prefix:
        return figures
    cap, budget = pool.config.max_total, pool.config.budget
    bounds = [{"le": "+Inf" if bound == inf else str(bound)} for bound in now.WAIT_BOUNDS]
    return figures | {
        "max_connections": [] if cap is None else [(cap, {})],
        "budget_limit": [] if budget is None else [(budget.limit, {})],
        "backend": [(int(state == now.backend), {"state": state}) for state in _STATES],
        "waits": [(getattr(now, f"waits_at_{limit}"), {"limit": limit}) for limit in _LIMITS],
        "wait_seconds_bucket": list(zip(accumulate(now.wait_counts), bounds, strict=True)),
        "wait_seconds_count": [(sum(now.wait_counts), {})],
        "wait_seconds_sum": [(now.wait_seconds, {})],
    }
