"""The thread pool. `executor` is public, and `workers` is the hub behind it.

A job is a `future` or a `batch` of a map's items. It runs on one of the `threads`, or in a
`loop_queue` if it is a coroutine. `nesting` serves a job that waits for its own subtask.
"""

from .executor import ThreadPool
from .metrics import ThreadPoolMetrics

__all__ = ["ThreadPool", "ThreadPoolMetrics"]
