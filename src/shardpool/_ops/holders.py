"""Who holds a pool's connections. A checkout notes a time and a task; the rest is read here."""

import threading
from asyncio import Task
from dataclasses import dataclass, replace
from math import inf
from threading import get_ident
from time import perf_counter
from typing import Any, Literal

from .._core.connection import WeakTask
from .._core.registry import Leased
from .._core.state import PoolState
from .._engine import now
from .._runtime import stacks

Activity = Literal["busy", "idle", "ended", "unknown"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Holder:
    """One lease, and the thread or task that took it. `str()` gives all of it, ready for a log."""

    pool: str
    """The pool's name."""
    seconds: float
    """How long the lease has been held."""
    thread: str
    """The name of the thread."""
    task: str | None = None
    """The name of the task, if a coroutine took the lease; "?" may stand for one that is gone."""
    activity: Activity = "unknown"
    """"busy", or "idle" as a worker is between jobs, or "ended"; "unknown" if it cannot be read."""
    where: str | None = None
    """The application's function, file and line in which it is busy now."""
    taken_at: str | None = None
    """Where the lease was taken. Known if that opened a connection, or `leak_timeout` is set."""
    pinned: str | None = None
    """Why an adapter keeps the lease between statements, if it does."""

    def __str__(self) -> str:
        who = f"thread {self.thread!r}"
        parts = [
            who if self.task is None else f"task {self.task!r} on {who}",
            f"for {self.seconds:,.{1 if self.seconds >= 1 else 3}f} s",
            self.where and f"now in {self.where}",
            {"idle": "now idle", "ended": "which has ended"}.get(self.activity),
            self.taken_at and f"taken in {self.taken_at}",
            self.pinned and f"pinned by {self.pinned}",
        ]
        return ", ".join(filter(None, parts))


def holders_of(*pools: PoolState) -> list[Holder]:
    """The longest first."""
    return describe([lease for pool in pools for lease in pool.read(pool.registry.leases)])


def describe(leases: list[Leased]) -> list[Holder]:
    leases = sorted(leases, key=lambda lease: lease.since)
    tasks = stacks.of_tasks({task for lease in leases if (task := _task(lease)) is not None})
    wanted = {_thread(lease) for lease in leases if lease.task is None and not lease.shard.ended}
    threads = stacks.of_threads() if wanted - {get_ident()} else {get_ident(): stacks.of_caller()}
    holders = []
    for lease in leases:
        holder, task = _named(lease), _task(lease)
        if lease.shard.ended if lease.task is None else task is None or task.done():
            holder = replace(holder, activity="ended")
        elif stack := threads.get(_thread(lease)) if task is None else tasks.get(task):
            where = stacks.place(stack)
            holder = replace(holder, activity="busy" if where else "idle", where=where)
        holders.append(holder)
    return holders


def _named(lease: Leased) -> Holder:
    """All that needs no stack."""
    name = None if lease.shard.ended else stacks.thread_name(_thread(lease))
    return Holder(
        pool=lease.pool,
        seconds=max(now() - lease.since, 0),
        thread=name or lease.shard.thread_name,
        task=_task_name(lease),
        taken_at=stacks.place(lease.taken_at or []),
        pinned=lease.pinned,
    )


def _thread(lease: Leased) -> int:
    return stacks.thread_of(lease.shard.loop) or lease.shard.owner


def _task(lease: Leased) -> Task[Any] | None:
    return None if lease.task is None else lease.task()


def _task_name(lease: Leased) -> str | None:
    if named := lease.task if isinstance(lease.task, WeakTask) else _task(lease):
        return named.get_name()
    return None if lease.task is None else "?"


class LongestHolder:
    """Names one pool's longest holder to callers who time out, at a cost that does not grow."""

    FRESH_FOR = 1.0
    """Seconds for which a holder is taken to be where it was."""
    REST = 50
    """After stacks have been read, none are for this many times as long as that took."""

    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._reading = threading.Lock()  # guards the next two
        self._rest_until = -inf
        self._latest: tuple[tuple[int, float], float, Holder] | None = None  # lease, when, holder

    def since(self, moment: float) -> Holder | None:
        """The holder that was last named, unless that was before `moment`."""
        latest = self._latest
        return latest[2] if latest and latest[1] >= moment else None

    def find(self) -> Holder | None:
        leases = self._state.read(self._state.registry.leases)
        if (lease := min(leases, key=lambda each: each.since, default=None)) is None:
            return None
        if not self._reading.acquire(timeout=2 * stacks.LOOP_PATIENCE):
            return _named(lease)
        try:
            return self._locate(lease)
        finally:
            self._reading.release()

    def _locate(self, lease: Leased) -> Holder:
        key, started = (lease.shard.id, lease.since), perf_counter()
        resting = started < self._rest_until
        if self._latest is not None and self._latest[0] == key:
            _, read_at, holder = self._latest
            if resting or now() - read_at < self.FRESH_FOR:
                return replace(holder, seconds=now() - lease.since, pinned=lease.pinned)
        if resting:
            return _named(lease)
        [holder] = describe([lease])
        self._latest = key, now(), holder
        self._rest_until = started + self.REST * (perf_counter() - started)
        return holder
