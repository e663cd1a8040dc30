"""The part of the public surface that is the same on `Pool` and `AsyncPool`."""

import atexit
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import count as counter
from types import EllipsisType
from typing import Any, ClassVar, Generic, TypeVar

from .._budget import Budget
from .._config import Config, Duration, Reservoir, checked, optional
from .._copying import NeverCopied
from .._core.lock import put_off
from .._engine import now
from .._events import Event
from .._manager import AsyncManager, Hooks, Manager, check_kind
from .._metrics import Metrics
from .._ops.diagnosis import Finding, Holding, diagnose
from .._ops.holders import Holder, holders_of
from .._runtime.fork import in_forked_child, keep_forever, this_process
from .._runtime.sockets import let_go
from .limits import mobility_of, settle
from .runner import Runner

M = TypeVar("M", bound=Manager[Any] | AsyncManager[Any])
R = TypeVar("R", bound=Runner)

_IMMORTAL = 2**32 - 1  # as a count of references on 3.13t
_numbers = counter(1)  # `next` is atomic
_pools: set[weakref.ref["BasePool[Any, Any]"]] = set()  # changed one atomic call at a time


class _NoManager(Manager[None]):
    def connect(self) -> None:
        """A closed pool does not dial."""


class BasePool(NeverCopied, Generic[M, R]):
    _manager_type: ClassVar[type[Any]]
    _runner_type: type[R]
    _last_metrics: Metrics | None = None  # written once it is closed, by `_let_go`

    def __init__(
        self,
        manager: M,
        *,
        max_size: int | EllipsisType | None = ...,
        min_idle: int = 0,
        acquire_timeout: Duration | None = 30,
        max_lifetime: Duration | None = 1800,
        idle_timeout: Duration | None = 600,
        max_uses: int | None = None,
        reap_interval: Duration = 30,
        reservoir: Reservoir | None = None,
        max_total: int | None = None,
        min_total: int = 0,
        budget: Budget | None = None,
        max_waiters: int | None = None,
        max_connecting: int | None = None,
        retry_for: Duration | None = 5,
        leak_timeout: Duration | None = None,
        on_event: Callable[[Event], object] | None = None,
        name: str | None = None,
    ) -> None:
        """Make a pool. Nothing is opened and no thread is started until it is used.

        `Config` describes the options. Durations are seconds or `timedelta`, and None switches a
        limit off. A bad value raises `ValueError` or `TypeError` naming the option. Unless it
        is given, `max_size` is 16, and rises to `max_total`, or else to the budget.
        """
        check_kind(manager, self._manager_type)
        self._given = checked(locals())  # replaced by `resize`, under the pool's lock
        optional(Budget, "budget", budget)
        self._given["name"] = name or f"pool-{next(_numbers)}"
        mobility = mobility_of(manager, reservoir)
        config = settle(self._given, manager, mobility)
        # Replaced only by the fork hook, and by `_let_go`.
        self._latest = self._runner_type(config, Hooks(manager), mobility)
        if reservoir is not None:
            reservoir._claim()
        _pools.add(weakref.ref(self, _pools.discard))

    @property
    def _runner(self) -> R:
        this_process()
        return self._latest

    @property
    def config(self) -> Config:
        """The settled options."""
        return self._runner.config

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._runner.state.closed

    def invalidate(self) -> None:
        """Retire every connection that has been opened, or has begun opening, so far.

        None of them is handed out again. Leases keep working, and close on return.
        """
        self._runner.state.invalidate()

    def resize(
        self,
        *,
        max_total: int | EllipsisType | None = ...,
        min_total: int | EllipsisType = ...,
        max_size: int | EllipsisType | None = ...,
        min_idle: int | EllipsisType = ...,
        max_waiters: int | EllipsisType | None = ...,
        max_connecting: int | EllipsisType | None = ...,
    ) -> None:
        """Change the limits that are given. A bad value raises, and changes nothing.

        Waiters get any new room at once. Surplus connections close now if they are idle, and else
        as they come back: no lease is cut short.
        """
        changes = checked({name: value for name, value in locals().items() if value is not ...})
        runner = self._runner

        def change() -> Config:
            settled = settle(self._given | changes, runner.hooks.manager, runner.mobility)
            self._given = self._given | changes
            return settled

        runner.state.resize(change)
        if changes.get("min_total") and not runner.state.closed:
            runner.prepare()

    def metrics(self) -> Metrics:
        """The figures of the whole process."""
        return self._last_metrics or self._runner.state.metrics()

    def holders(self) -> list[Holder]:
        """Each lease, the oldest first: who took it, and where that thread or task is now.

        It pauses the process's other threads for a moment, to read their stacks.
        """
        return holders_of(self._runner.state)

    def diagnose(self, since: Metrics | None = None) -> list[Finding]:
        """Say what is wrong and which setting to change, worst first. A healthy pool gives `[]`.

        It judges the time since an earlier `metrics()` reading, or else the pool's whole life.
        """
        if not isinstance(since, Metrics | None):
            raise TypeError(f"since must be a reading from metrics(), not {type(since).__name__}")
        runner, metrics, since = self._runner, self.metrics(), since or Metrics()
        holding = Holding(
            holders=self.holders(),
            named=runner.longest.since(now() - (metrics.seconds - since.seconds)),
            pin_reason=runner.state.last_pin_reason,
        )
        return diagnose(self.config, metrics, since, holding, movable=runner.mobility.movable)

    def local_size(self) -> int:
        """The connections of the calling thread's shard: idle, leased or being opened."""
        shard = self._runner.current_shard()
        return 0 if shard is None else shard.size

    def local_idle(self) -> int:
        """The idle connections of the calling thread's shard."""
        shard = self._runner.current_shard()
        return 0 if shard is None else shard.idle_count

    def __repr__(self) -> str:
        if not hasattr(self, "_latest"):
            return f"<{type(self).__name__}, not initialized>"
        return f"<{type(self).__name__} {self.config.name!r}{', closed' if self.closed else ''}>"

    def __del__(self) -> None:
        runner = getattr(self, "_latest", None)
        if runner is None or runner.state.closed or runner.state.lock.defunct():
            return
        if not put_off(_close_dropped, runner):
            _close_dropped(runner)

    def _let_go(self, finished: bool) -> None:
        """On 3.13t the engine makes a busy pool immortal. Once closed, it must keep nothing."""
        if finished and sys.getrefcount(self) == _IMMORTAL:
            self._last_metrics, old = self.metrics(), self._latest
            config = replace(old.config, on_event=None, budget=None, reservoir=None)
            self._given |= {"on_event": None, "budget": None, "reservoir": None}
            self._latest = self._runner_type(config, Hooks(_NoManager()), old.mobility)
            self._latest.state.close(None, None, None)

    def _after_fork(self) -> None:
        old = self._latest
        registry = old.state.registry
        keep_forever((old, registry.shards(), inherited := registry.connections()))
        for each in inherited:
            if each.socket is not None:
                let_go(each.socket)
        self._latest = self._runner_type(old.config, old.hooks, old.mobility)
        if old.state.closed:
            self._latest.state.closed = self._latest.state.flags.busy = True


def _close_dropped(runner: Runner) -> None:
    own = runner.current_shard()
    runner.shut(own, None, None)
    if own is not None:
        runner.run_owner_jobs(own)


def _living() -> list[BasePool[Any, Any]]:
    return [pool for reference in _pools.copy() if (pool := reference()) is not None]


def _reset_in_child() -> None:
    for pool in _living():
        pool._after_fork()


@atexit.register
def _leave_unfinished_jobs() -> None:
    """Their finalizers would run when the modules that they need are gone."""
    for pool in _living():
        registry = pool._latest.state.registry
        keep_forever((pool._latest, registry.shards(), registry.connections()))


in_forked_child(_reset_in_child)
