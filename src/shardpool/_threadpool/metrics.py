"""A thread pool's figures, and which of its jobs are stuck."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from .._engine import now
from .._ops.diagnosis import Finding
from .._runtime import stacks
from .engine import Tally
from .waits import Waits

# Seconds after which a job counts as stuck: if others have waited as long to start, and if not.
_STALL, _STUCK = 1.0, 10.0
_MOST_NAMED = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadPoolMetrics:
    """The figures of one `ThreadPool` in this process. Each item of a `map` counts as a job.

    The first eight are gauges, which may disagree for a moment while the pool is in use. The rest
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
    longest_running_seconds: float = 0.0
    """For how long the oldest of `running` has run."""
    longest_queued_seconds: float = 0.0
    """For how long the oldest of `queued` has waited."""

    submitted: int = 0
    """Jobs accepted."""
    completed: int = 0
    """Jobs that returned."""
    failed: int = 0
    """Jobs that raised, or were lost to a failed initializer."""
    cancelled: int = 0
    """Jobs that were cancelled before they started, or that raised because they were."""
    rejected: int = 0
    """Calls refused, because the queue was full or the pool was shut down or broken."""


def total(tallies: list[Tally]) -> Tally:
    result = Tally()
    for name in ("completed", "failed", "cancelled", "started"):  # so no end lacks its start
        setattr(result, name, sum(getattr(tally, name) for tally in tallies))
    return result


def measure(waits: Waits, rest: Tally, submitted: int, rejected: int) -> ThreadPoolMetrics:
    """Under the scheduler's lock. `rest` has what no living thread has counted."""
    workers, members = waits.workers, list(waits.workers.members.values())
    jobs = total([rest, *members, *waits.spares, *(each.loop_queue.tally for each in members)])
    firsts = map(_first_unstarted, workers.lines())
    queued = [job.since for job in (*firsts, *workers.owner.maps) if job]
    running = [began for began, *_ in _running(waits)]
    moment = now()
    return ThreadPoolMetrics(
        queued=max(0, submitted - jobs.started),
        running=jobs.started - jobs.completed - jobs.failed - jobs.cancelled,
        workers=len(members) - workers.ended,
        idle_workers=workers.count_free(),
        spare_threads=len(waits.spares),
        max_workers=workers.settings.size,
        longest_running_seconds=moment - min(running, default=moment),
        longest_queued_seconds=moment - min(queued, default=moment),
        submitted=submitted,
        completed=jobs.completed,
        failed=jobs.failed,
        cancelled=jobs.cancelled,
        rejected=rejected,
    )


def _first_unstarted(line: deque[Any]) -> Any:
    with suppress(IndexError):  # it cannot be iterated, as workers pop meanwhile
        return next(job for index in count() if (job := line[index]).unstarted)


def _running(waits: Waits) -> Iterator[tuple[float, Any, Any]]:
    """For each job: when it began, its function or task, and its thread's id."""
    members = waits.workers.members.copy().values()
    for each in (*members, *waits.spares.copy()):
        if (began := each.began) and (function := each.function) is not None:
            yield began, function, each.thread.ident
    for worker in members:
        for future, task in worker.loop_queue.tasks.copy().items():
            yield future.since, task, stacks.thread_of(worker.loop_queue.loop_thread.loop)


def diagnose(waits: Waits, metrics: ThreadPoolMetrics) -> list[Finding]:
    moment, limit = now(), _STALL if metrics.longest_queued_seconds >= _STALL else _STUCK
    stuck = [job for job in _running(waits) if moment - job[0] >= limit]
    if not (stuck := sorted(stuck, key=lambda job: job[0])[:_MOST_NAMED]):
        return []
    of_threads = stacks.of_threads()
    of_tasks = stacks.of_tasks([job[1] for job in stuck if isinstance(job[1], asyncio.Task)])
    findings = []
    for began, what, thread in stuck:
        stack = of_tasks.get(what) if isinstance(what, asyncio.Task) else None
        place = stacks.place(stack or of_threads.get(thread, []))
        findings.append(
            Finding(
                code="job-stuck",
                cause=f"{_name(what)} has run for {moment - began:.1f} s"
                + (f", and is in {place}" if place else f" on {stacks.thread_name(thread)}"),
                evidence=f"{metrics.running:,} jobs are running and {metrics.queued:,} are queued, "
                f"the oldest of those for {metrics.longest_queued_seconds:.1f} s",
                setting=None,
                advice="run it in a group with a timeout, and have it ask shardpool.cancelled()",
            )
        )
    return findings


def _name(what: Any) -> str:
    """Never a repr, which may show a password among the arguments."""
    if isinstance(what, partial):
        return _name(what.func)
    if isinstance(what, asyncio.Task):
        return _name(what.get_coro())
    return "a coroutine" if what is None else getattr(what, "__qualname__", type(what).__qualname__)
