"""A thread pool's figures at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadPoolMetrics:
    """The figures of one `ThreadPool` in this process. Each item of a `map` counts as a job.

    The first six are gauges, which may disagree for a moment while the pool is in use. The rest
    are counters. At rest, `submitted == queued + running + completed + failed + cancelled`.
    """

    queued: int = 0
    """Jobs that have not started."""
    running: int = 0
    """Functions and coroutines that have started and not ended, those that wait included."""
    workers: int = 0
    """Workers that have started and not ended."""
    idle_workers: int = 0
    """Those of `workers` whose thread has no function to run."""
    spare_threads: int = 0
    """Further threads, which run subtasks in the place of a job that waits."""
    max_workers: int = 0
    """The most that `workers` can be."""

    submitted: int = 0
    """Jobs accepted."""
    completed: int = 0
    """Jobs that returned."""
    failed: int = 0
    """Jobs that raised, or were lost to a failed initializer."""
    cancelled: int = 0
    """Jobs cancelled."""
    rejected: int = 0
    """Calls refused, because the queue was full or the pool was shut down or broken."""
