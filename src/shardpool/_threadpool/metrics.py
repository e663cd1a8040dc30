"""A thread pool's figures, and how its jobs are counted."""

from dataclasses import dataclass

from .._engine import Tally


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


class Counts:
    """What no living thread has on its own `Tally`. Guarded by the workers' lock."""

    __slots__ = ("submitted", "rejected", "_tally")

    def __init__(self) -> None:
        self.submitted = 0
        self.rejected = 0
        self._tally = Tally()  # of jobs that never ran, and of spares that have ended

    def drop(self, jobs: int, failed: bool) -> None:
        self._tally.started += jobs
        self._tally.failed += jobs if failed else 0
        self._tally.cancelled += 0 if failed else jobs

    def inherit(self, tally: Tally) -> None:
        self._tally = _total([self._tally, tally])

    def read(self, tallies: list[Tally]) -> ThreadPoolMetrics:
        """The figures of jobs, given the tallies of the living."""
        total = _total([self._tally, *tallies])
        return ThreadPoolMetrics(
            queued=max(0, self.submitted - total.started),
            running=total.started - total.completed - total.failed - total.cancelled,
            submitted=self.submitted,
            completed=total.completed,
            failed=total.failed,
            cancelled=total.cancelled,
            rejected=self.rejected,
        )


def _total(tallies: list[Tally]) -> Tally:
    total = Tally()
    for name in ("completed", "failed", "cancelled", "started"):  # so no end lacks its start
        setattr(total, name, sum(getattr(tally, name) for tally in tallies))
    return total
