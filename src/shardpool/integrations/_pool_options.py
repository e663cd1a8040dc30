"""The options that psycopg_pool's stand-in and Django's `ENGINE`s share."""

from shardpool import Budget
from shardpool.adapters import TUNING

FOR_POOL = "max_total", "acquire_timeout", *TUNING
"""Those of `shardpool.Pool`, which are passed on as they are."""

RENAMED = {
    "timeout": "acquire_timeout",
    "max_idle": "idle_timeout",
    "max_waiting": "max_waiters",
    "num_workers": "max_connecting",
}
"""Those of psycopg_pool that `Pool` has under another name."""


def within_limits(min_size: int, cap: int | None, budget: object) -> int:
    """Lower `min_size` to the cap and to the budget, as those are what protect the server."""
    return min(min_size, cap or min_size, budget.limit if isinstance(budget, Budget) else min_size)
