"""A shard that knows its runner, and gives the engine what a hit needs."""

import sys
from asyncio import AbstractEventLoop, current_task, tasks
from math import inf
from threading import get_ident
from typing import Any

from .._core import lock
from .._core.shard import AnyLease, Shard
from .._core.waiter import Waiter
from .._engine import now
from .._manager import Meta
from .._runtime import cancellation
from .._runtime.loops.ticker import Ticker
from .._runtime.stacks import thread_name
from .flows.cancels import cancel_queries
from .runner import Runner, require_real_threads

COARSE_ENOUGH = 10.0
"""Seconds from which an expiry may come a few milliseconds early, for a cheaper clock."""

# Before 3.12, `current_task` is written in Python.
_task_of = current_task if sys.version_info >= (3, 12) else vars(tasks)["_current_tasks"].get


class PoolShard(Shard):
    def __init__(
        self, runner: Runner, lease_type: type[AnyLease], loop: AbstractEventLoop | None
    ) -> None:
        config, hooks, state = runner.config, runner.hooks, runner.state
        require_real_threads()
        if state.closed or state.lock.defunct():
            raise state.closed_error()
        shortest_limit = min(config.max_lifetime or inf, config.idle_timeout or inf)
        super().__init__(
            id=next(runner.shard_ids),
            owner=get_ident(),
            loop=loop,
            flags=state.flags,
            ring=state.registry.ring,
            queue=state.queue,
            moves_freely=runner.mobility.movable and not runner.mobility.hooked,
            direct=config.leak_timeout is None,
            announces=config.on_event is not None,
            coarse=hooks.recycle is None and shortest_limit >= COARSE_ENOUGH,
            max_size=min(config.max_size or sys.maxsize, sys.maxsize),
            min_idle=min(config.min_idle, sys.maxsize),
            timeout=config.acquire_timeout and config.acquire_timeout * 1.0,  # a copy of its own
            lease_type=lease_type,
            meta_type=Meta,
            waiter_type=Waiter,
            recycle=_own_copy(hooks.recycle),
            renew=_own_copy(hooks.renew),
            commit=_own_copy(hooks.commit),
            reset=_own_copy(hooks.reset),
            locking=lock.locking(),
            mark=state.lock.mark,
            task_of=_task_of,
            job_variable=cancellation.of_task,
        )
        self.note_owner()
        self.runner, self.lock = runner, state.lock
        self.ticker: Ticker | None = None  # written by the owner

    current_job = staticmethod(cancellation.current)  # for the native engine

    def note_owner(self) -> None:
        """On the thread that has made or adopted it."""
        self.thread_name = thread_name(get_ident()) or str(get_ident())
        self.runs_jobs = cancellation.of_thread.find is not None

    def cancel_queries(self) -> None:
        self.lock.run(cancel_queries, self.runner)

    def settle(self) -> None:
        self.runner.state.settle(self)

    def waited(self, seconds: float) -> None:
        self.runner.announce("waited", since=now() - seconds)

    def give_up(self, waiter: Waiter) -> None:
        self.runner.state.give_up(waiter)

    def stop_ticker(self) -> None:
        if (ticker := self.ticker) is not None:
            ticker.stop()


def _own_copy(hook: Any) -> Any:
    """Bind a method afresh, so that this thread shares one reference count fewer."""
    return hook.__func__.__get__(hook.__self__) if hasattr(hook, "__func__") else hook
