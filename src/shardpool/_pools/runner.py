"""What a flow is, and the runner that serves it, by blocking or by awaiting."""

import logging
import threading
from abc import abstractmethod
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from inspect import iscoroutinefunction
from itertools import count
from math import inf
from threading import get_ident, main_thread
from types import BuiltinFunctionType
from typing import Any, ClassVar, TypeVar, cast

from .._budget import Budget
from .._budget.ledger import Share
from .._config import Config
from .._core.connection import Mobility
from .._core.lock import locking, put_off
from .._core.registry import Jobs
from .._core.shard import Shard
from .._core.share import Demand
from .._core.state import PoolState
from .._core.waiter import Completion
from .._engine import Waker, now
from .._errors import PoolError, safe_text
from .._events import Event, EventKind
from .._manager import PLAIN_HOOKS, Hooks
from .._ops.holders import LongestHolder, describe, holders_of
from .._runtime import stacks
from .._runtime.loops.companions import shared_claim
from .._runtime.loops.ticker import Ticker
from .._runtime.steps import run_steps
from .._runtime.threads import unless_short
from .._runtime.tls import recover_from_tls

T = TypeVar("T")

Flow = Generator[Any, Any, T]
"""A procedure written once for threads and coroutines.

It yields each call that may block, as in `conn = yield manager.connect()`. With a sync manager the
call is over by then, and the runner sends its result straight back. With an async one the runner
awaits it first. Handlers for cancellation never yield, so a second cancellation cannot hurt.
"""

log = logging.getLogger("shardpool")


class Overdue(Exception):
    """A check was cut short by its acquire's deadline."""


def require_real_threads() -> None:
    if type(threading.get_ident) is not BuiltinFunctionType:
        raise PoolError(
            "shardpool needs real threads, and gevent or eventlet has monkey-patched them: use a "
            "threaded worker, such as gunicorn's gthread"
        )


class Runner(Jobs):
    """Runs one pool's flows in one process. A forked child gets a new one."""

    aborts: tuple[type[BaseException], ...] = (GeneratorExit,)  # these mean that a job is off
    shield: ClassVar[Any] = None

    def __init__(self, config: Config, hooks: Hooks, mobility: Mobility) -> None:
        self.hooks, self.mobility = hooks, mobility
        budget = cast("Budget | None", config.budget)
        self._share = None if budget is None else Share(budget._ledger(), budget.limit, self)
        self.state = PoolState(config, mobility, self, type(self).shield, self._share)
        self.longest = LongestHolder(self.state)
        self._reported_until = -inf  # older leases have been logged; used only by the timer
        self.shard_ids = count(1)  # `next` is atomic
        self._period = inf  # of the pool's timer; written under its lock, or to ask for a retry
        self._timers: list[Ticker] = []  # the last is the one that runs; each change is atomic

    @property
    def config(self) -> Config:
        return self.state.registry.config

    # What differs between blocking and awaiting

    @abstractmethod
    def current_shard(self) -> Shard | None:
        """The caller's shard, if it has one."""

    @abstractmethod
    def launch(self, kind: str, shard: Any, job: Flow[None]) -> None:
        """Run a primed job where `shard` allows (anywhere, if None); or close it, if nowhere."""

    @abstractmethod
    def waker(self) -> Waker:
        """A waker for the calling thread or task."""

    @abstractmethod
    def before_wait(self, shard: Shard | None, waker: Waker) -> float:
        """Help along what a caller is about to wait for. Gives the longest that it may sleep."""

    def step(self, flow: Flow[None]) -> Any:
        """A step that runs a whole flow."""
        return run_steps(flow)

    def within(self, deadline: float, step: Any) -> Any:
        """The same step, cut short with `Overdue` at the deadline if it can be."""
        return step

    def run_owner_jobs(self, shard: Shard) -> None:
        """If the caller owns `shard`, do the work that only it may do."""

    # For flows

    def require_open(self) -> None:
        """Refuse a call that could never be answered."""
        if self.state.closed or self.state.lock.defunct():
            raise self.state.closed_error()
        if get_ident() in locking():
            raise PoolError("a finalizer that interrupts a pool can release, but cannot acquire")

    def prepare(self) -> None:
        """Before a call that may dial: join the budget, and see to `min_total`."""
        if self._share is not None and not self._share.ready:
            self._share.join()
            self.state.meet(self._share.target)  # a close that came meanwhile must leave again

    def report(self, what: str, error: BaseException, level: int = logging.WARNING) -> None:
        """Deal with an error that no caller will see, on the thread that met it, and log it.

        The log has its type, the application's line that led to it, and its text where that is
        known to hold no secret. Handlers find the error itself in `record.error`.
        """
        recover_from_tls(error)
        detail = type(error).__name__
        if call := stacks.innermost(calls := stacks.of_error(error)) or next(iter(calls), None):
            detail += f" at {call.file}:{call.line}, in {call.function}"
        if text := safe_text(error):
            detail += f": {text}"
        if isinstance(error, TypeError | AttributeError | NameError):  # a bug, not a bad connection
            level = logging.WARNING
            hook = getattr(self.hooks.manager, what, None) if self.mobility.on_loops else None
            if hook and what not in PLAIN_HOOKS and not iscoroutinefunction(hook):
                detail += "; should it be `async def`?"
        log.log(
            level, "pool %r: %s raised %s", self.config.name, what, detail, extra={"error": error}
        )

    def ask(self, hook: str, *args: object) -> object:
        """Put a question to the manager. One that raises has said no."""
        try:
            answer = getattr(self.hooks.manager, hook)(*args)
            return answer if type(answer) in (str, int) else bool(answer)
        except Exception as failure:
            self.report(hook, failure)
            return False

    def announce(
        self,
        kind: EventKind,
        *,
        since: float,
        reason: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        """Tell `on_event`, if there is one, of something that began at `since`."""
        if self.config.on_event is not None and not self.state.lock.defunct():
            event = Event(kind, self.config.name, now() - since, reason, error)
            if not put_off(self._deliver, event):  # a finalizer can end a job inside the lock
                self._deliver(event)

    def _deliver(self, event: Event) -> None:
        assert self.config.on_event is not None
        try:
            self.config.on_event(event)
        except KeyboardInterrupt:
            raise
        except BaseException as failure:
            if isinstance(failure, SystemExit) and get_ident() == main_thread().ident:
                raise  # it may be a signal handler's
            self.report("on_event", failure)

    def log_reports(self) -> None:
        """Log and announce what transitions have learned of the backend."""
        queue = self.state.backend.reports
        while queue:
            try:
                entry = queue.popleft()
            except IndexError:
                return
            log.warning("pool %r: %s", self.config.name, entry.text, extra={"error": entry.error})
            if entry.state == "healthy":
                self.announce("backend_up", since=entry.since)
            elif entry.state is not None:
                self.announce("backend_down", since=now(), reason=entry.state, error=entry.error)

    def wait_for(self, shard: Shard | None, completion: Completion, deadline: float) -> Flow[bool]:
        """Wait for background work, and say whether it finished in time."""
        while True:
            longest = self.before_wait(shard, completion.waker)
            if not completion.pending:
                return True
            if (left := deadline - now()) <= 0:
                return False
            yield completion.waker.wait(min(left, longest))

    # For the budget

    def demand(self) -> Demand:
        return self.state.demand() or Demand()

    def meet(self, target: float) -> None:
        self.state.meet(target)

    def describe(self, *, holders: bool) -> dict[str, Any]:
        """For `shardpool status`, which asks from another process."""
        metrics = self.state.metrics()
        return {
            "idle": metrics.idle + metrics.parked,
            "leased": metrics.live - metrics.idle,
            "holders": [*map(asdict, holders_of(self.state))] if holders else [],
        }

    # Jobs, shards and the timer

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
        """From a transition: have a job run in the background, where `shard` allows."""
        self.state.lock.later(partial(self.start, kind, shard, job))

    def add_shard(self, shard: Any) -> None:
        """Register a shard. If its ticker runs already, a close that has missed it stops that."""
        self.state.add_shard(shard)
        if self.state.closed:  # too late for `shut` to have seen it
            shard.stop_ticker()

    def shards(self) -> list[Any]:
        """Under the lock if it can be: a child must read the table, so nobody contends for it."""
        return self.state.read(self.state.registry.shards)

    def shut(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        """Close the pool's state, with these arguments, and stop the timers."""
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
        self.log_reports()
        if self.config.leak_timeout is None:
            return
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
