"""The parts of a pool's state, and the steps with which every transition ends."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import count
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._config import Config
from .._engine import Ring, SharedFlags, WaitQueue
from .._metrics import Metrics
from .connection import Mobility
from .dialer import Dialer
from .dispatch import STAND_BY, Dispatcher
from .fallback import Fallback
from .idle import IdleSet
from .limiter import BudgetShare, Limiter
from .lock import PoolLock
from .refill import Refiller, idle_limit
from .refusals import Refusals
from .registry import Registry
from .shard import Jobs
from .shrinker import Shrinker
from .siblings import Siblings
from .stats import Stats
from .waiter import Completion, Waiter
from .watch import Watch

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Parts")


def transition(
    method: Callable[Concatenate[S, P], R],
) -> Callable[Concatenate[S, P], R | None]:
    """Run a method under the lock, and then serve the waiters. None if it is put off or skipped."""

    def step(state: S, *args: Any) -> R:
        result = method(state, *args)  # type: ignore[call-arg]
        state._finish()
        return result

    @wraps(method)
    def run(state: S, *args: Any) -> R | None:
        return state.lock.run(step, state, *args)

    return cast("Callable[Concatenate[S, P], R | None]", run)


def bound(limit: int | None) -> int:
    return sys.maxsize if limit is None else min(limit, sys.maxsize)


class Parts:
    def __init__(
        self,
        config: Config,
        mobility: Mobility,
        ring: Ring | None,
        jobs: Jobs,
        shield: Callable[..., Any] | None,
        share: BudgetShare | None = None,
    ) -> None:
        self.queue = queue = WaitQueue[Waiter](bound(config.max_waiters), Metrics.WAIT_BOUNDS)
        self.lock = PoolLock(queue.lock, shield)
        self.flags = flags = SharedFlags()
        flags.idle_timeout = idle_limit(config)
        flags.max_uses = min(config.max_uses or inf, 2**63)
        self.config, self._mobility, self._stats = config, mobility, Stats()
        self.registry = registry = Registry(self._stats)
        self._limiter = Limiter(config, share)
        self.dialer = dialer = Dialer(config, flags, self._limiter, registry, self._stats, jobs)
        self._idle = idle = IdleSet(config, mobility, ring, flags, registry, self._stats, jobs)
        self._dispatcher = Dispatcher(
            mobility, flags, queue, idle, self._limiter, dialer, registry, self._stats, jobs
        )
        self._fallback = Fallback(mobility, flags, queue, dialer, self._dispatcher, registry)
        self._siblings = Siblings(flags, dialer, idle, registry, self._stats)
        self._watch = Watch(config, flags, queue, dialer, idle, registry, jobs)
        self._refiller = Refiller(config, queue, idle, dialer, registry)
        self._shrinker = Shrinker(
            flags, queue, self._limiter, dialer, idle, self._refiller, registry
        )
        self.refusals = Refusals(config, dialer, registry, share)
        self.last_pin_reason: str | None = None  # written by any holder, without the lock
        self._early_turns = count(-(2**62))
        self._closers: list[Completion] = []  # callers of `close(wait=...)`
        self._size_noted = bool(config.max_total or config.budget) or config.max_size is None

    @property
    def closed(self) -> bool:
        return self._dispatcher.closed

    def look_at(self, waiter: Waiter) -> float:
        """When a waiter is to call `look_again`, though nobody wakes it. Needs no lock."""
        return min(
            waiter.patient_until, self._dispatcher.look_at + STAND_BY * (not waiter.keeps_pace)
        )

    def _finish(self) -> None:
        self._dispatcher.shrinking = self._shrinker.run()
        self._dispatcher.run()
        self._dispatcher.start_clocks()
        if self.config.min_total and not self.closed:
            self._refiller.keep_total()
        self._shrinker.ask_budget()
        if (self._watch.sheds or self.dialer.health.state != "healthy") and not self.closed:
            self._watch.keep_up()
        self._tell_closers()

    def _tell_closers(self) -> None:
        if self.closed and not self._limiter.in_use:
            if self._limiter.share is not None:
                self._limiter.share.leave()
            while self._closers:
                self._closers.pop().finish_one(self.lock)
