"""What the two runners share: their shards, the starting of jobs, and the timer."""

import sys
from abc import abstractmethod
from asyncio import AbstractEventLoop, current_task, tasks
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from math import inf
from threading import get_ident
from typing import Any, ClassVar, cast
from weakref import ref

from .._budget import Budget
from .._budget.ledger import Share
from .._config import Config
from .._core import lock
from .._core.connection import Connection, Mobility
from .._core.flows import jobs
from .._core.flows.cancels import cancel_queries
from .._core.flows.flow import Flow, Hooks, Runner, announce, log, log_reports
from .._core.shard import AnyLease, Shard
from .._core.share import Demand
from .._core.state import PoolState
from .._core.waiter import Completion, Dial, Transfer, Waiter
from .._engine import Ring, now
from .._manager import Meta
from .._ops.holders import Holder, LongestHolder, describe, holders_of
from .._runtime import cancellation
from .._runtime.loops.companions import shared_claim
from .._runtime.loops.ticker import Ticker
from .._runtime.stacks import thread_name
from .._runtime.threads import require_real_threads, unless_short

COARSE_ENOUGH = 10.0
"""Seconds from which an expiry may come a few milliseconds early, for a cheaper clock."""

# Before 3.12, `current_task` is written in Python.
_task_of = current_task if sys.version_info >= (3, 12) else vars(tasks)["_current_tasks"].get


class PoolShard(Shard):
    """A shard that knows its runner."""

    def __init__(
        self, runner: "BaseRunner", lease_type: type[AnyLease], loop: AbstractEventLoop | None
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
            ring=runner.ring,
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
        announce(self.runner, "waited", since=now() - seconds)

    def give_up(self, waiter: Waiter) -> None:
        self.runner.state.give_up(waiter)

    def stop_ticker(self) -> None:
        if (ticker := self.ticker) is not None:
            ticker.stop()


def _own_copy(hook: Any) -> Any:
    """Bind a method afresh, so that this thread shares one reference count fewer."""
    return hook.__func__.__get__(hook.__self__) if hasattr(hook, "__func__") else hook


class BaseRunner(Runner):
    """A forked child gets a new one."""

    aborts: tuple[type[BaseException], ...] = (GeneratorExit,)
    shield: ClassVar[Any] = None

    def __init__(self, config: Config, hooks: Hooks, mobility: Mobility) -> None:
        self.hooks, self.mobility = hooks, mobility
        budget = cast("Budget | None", config.budget)
        self._share = None if budget is None else Share(budget._ledger(), budget.limit, self)
        self.ring = Ring(config.reservoir.capacity) if config.reservoir else None
        self.state = PoolState(config, mobility, self.ring, self, type(self).shield, self._share)
        self.longest = LongestHolder(self.state)
        self._reported_until = -inf  # older leases have been logged; used only by the timer
        self.shard_ids = count(1)  # `next` is atomic
        self._period = inf  # of the pool's timer; written under its lock, or to ask for a retry
        self._timers: list[Ticker] = []  # the last is the one that runs; each change is atomic

    @abstractmethod
    def current_shard(self) -> PoolShard | None:
        """The caller's shard, if it has one."""

    @abstractmethod
    def launch(self, kind: str, shard: Any, job: Flow[None]) -> None:
        """Run a primed job where `shard` allows (anywhere, if None); or close it, if nowhere."""

    def prepare(self) -> None:
        if self._share is not None and not self._share.ready:
            self._share.join()
            self.state.meet(self._share.target)  # a close that came meanwhile must leave again

    def demand(self) -> Demand:
        return self.state.demand() or Demand()

    def meet(self, target: float) -> None:
        self.state.meet(target)

    def longest_holder(self) -> Holder | None:
        return self.longest.find()

    def describe(self, *, holders: bool) -> dict[str, Any]:
        """For `shardpool status`, which asks from another process."""
        metrics = self.state.metrics()
        return {
            "idle": metrics.idle + metrics.parked,
            "leased": metrics.live - metrics.idle,
            "holders": [*map(asdict, holders_of(self.state))] if holders else [],
        }

    def job_name(self, kind: str) -> str:
        return f"shardpool-{self.config.name}-{kind}"

    def start(self, kind: str, shard: Shard | None, job: Flow[None]) -> None:
        next(job)
        try:
            self.launch(kind, shard, job)
        except Exception:
            job.close()
            raise

    def start_later(self, kind: str, shard: Any, job: Flow[None]) -> None:
        self.state.lock.later(partial(self.start, kind, shard, job))

    def start_dial(self, dial: Dial) -> None:
        job = jobs.open_connection(self, dial, self.aborts)
        dial.job = ref(job)
        self.start_later("dial", dial.shard, job)

    def cancel_dial(self, dial: Dial) -> None:
        """Only a task can be cancelled."""

    def start_detach(self, shard: Shard, connection: Connection, transfer: Transfer | None) -> None:
        self.start_later("detach", shard, jobs.detach_idle(self, shard, connection, transfer))

    def start_close(
        self,
        shard: Shard | None,
        connection: Connection,
        transfer: Transfer | None,
        completion: Completion | None,
    ) -> None:
        home = None if self.mobility.portable(connection) else shard
        job = jobs.close(self, connection, transfer, completion)
        if (cancelling := connection.cancelling) is None:
            self.start_later("close", home, job)
        else:
            cancelling.close = partial(self.start_later, "close", home, job)
            self.state.lock.later(cancelling.wake)

    def add_shard(self, shard: PoolShard) -> None:
        """Register a shard. If its ticker runs already, a close that has missed it stops that."""
        self.state.add_shard(shard)
        if self.state.closed:  # too late for `shut` to have seen it
            shard.stop_ticker()

    def shards(self) -> list[Any]:
        """Under the lock if it can be: a child must read the table, so nobody contends for it."""
        return self.state.read(self.state.registry.shards)

    def shut(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        self.state.close(own, prompt, whole)
        for shard in self.shards():
            shard.stop_ticker()

    def maintain_every(self, seconds: float) -> None:
        if seconds != self._period:
            self._period = seconds
            self.state.lock.later(self._set_timer)

    def _set_timer(self) -> None:
        """Several threads may be here at once, so each ends by checking what it has done."""
        period = None
        while period != self._period:
            period, old = self._period, self._timers.copy()
            if period < inf and (claim := unless_short(shared_claim)) is not None:
                self._timers.append(Ticker(claim, period, self.maintain))
                old = self._timers[:-1]
            elif period < inf:
                period = self._period = inf  # there is no loop, so a later transition asks again
            for timer in old:
                timer.stop()
                with suppress(ValueError):
                    self._timers.remove(timer)

    def maintain(self) -> None:
        self.state.maintain()
        log_reports(self)
        if self.config.leak_timeout is not None:
            self._report_overdue()

    def _report_overdue(self) -> None:
        assert self.config.leak_timeout is not None
        reported, cutoff = self._reported_until, now() - self.config.leak_timeout
        self._reported_until = cutoff
        for lease in self.state.read(self.state.registry.leases):
            if reported < lease.since <= cutoff:
                log.warning(
                    "pool %r: a lease is past leak_timeout, held by %s. Its stack then:\n%s",
                    self.config.name,
                    *describe([lease]),
                    "\n".join(f"  {call}" for call in reversed(lease.taken_at or [])),
                )
