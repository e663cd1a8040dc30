"""The thread pool. Each module imports only those that are listed after it.

- `executor`, `group` and `mapping` are what a program calls.
- `scheduler` accepts jobs, counts them and ends the pool, with `backlog`, `tracers` and `metrics`.
- `waits` serves a job that waits for another, and `workers` finds a thread for each function.
- `batch` is the job of a map, `threads` runs functions, and `coroutines` runs the rest.
- `future` is the job of one call, and `scope` is what jobs are cancelled with.
- `settings`, `waker` and `engine` import nothing of the thread pool's.
"""

from .executor import ThreadPool
from .group import Group
from .metrics import ThreadPoolMetrics

__all__ = ["Group", "ThreadPool", "ThreadPoolMetrics"]
