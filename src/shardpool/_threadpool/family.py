"""Which jobs are related: one that came from outside, its subtasks, theirs, and so on."""

from collections import OrderedDict
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .threads import Job
    from .workers import Workers

# The family and the depth of the job whose coroutine is running.
of_coroutine: ContextVar["tuple[Family, int] | None"] = ContextVar("shardpool_family", default=None)


class Family:
    """A job from outside has depth 0, and a subtask is one deeper than its submitter."""

    def __init__(self, workers: "Workers") -> None:
        self._workers = workers
        # What any thread may run, by depth. Guarded by the workers' lock.
        self._queued: dict[int, OrderedDict[Job, None]] = {}

    def add(self, job: "Job") -> None:
        self._queued.setdefault(job.depth, OrderedDict())[job] = None

    def discard(self, job: "Job") -> None:
        if (level := self._queued.get(job.depth)) is not None:
            level.pop(job, None)
            if not level:
                self._queued.pop(job.depth, None)

    def next_deeper_than(self, depth: int) -> "Job | None":
        """The oldest unstarted job of the nearest depth that has one."""
        levels = (level for each, level in sorted(self._queued.items()) if each > depth)
        return next((job for level in levels for job in level if job.unstarted), None)

    def extend_to(self, context: Context, depth: int) -> None:
        """Take in what is submitted by the coroutine, of that depth, that will run in `context`."""
        context.run(of_coroutine.set, (self, depth))


def of_running_coroutine(workers: "Workers") -> tuple[Family, int] | None:
    found = of_coroutine.get()
    return found if found is not None and found[0]._workers is workers else None
