"""A pool's transitions. Each runs whole under its lock, with no I/O, and then serves waiters."""

import sys
from collections.abc import Callable
from contextvars import Context
from functools import wraps
from itertools import count
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._config import Config
from .._engine import now
from .._engine.states import IN_QUEUE, ConnectionState, WaiterState
from .._errors import PoolClosed, TooManyWaiters
from .._manager import FastPath
from .._metrics import Metrics
from .._runtime.sockets import Identity
from .backend import Backend, Failure, Report
from .connection import Connection, Mobility
from .dispatch import Dispatcher
from .idle import IdleSet
from .limiter import Limiter, Obstacle
from .lock import PoolLock
from .refusal import Refusals
from .registry import Jobs, Registry
from .replenish import Replenisher
from .shard import AnyLease, Shard
from .share import BudgetShare, Demand
from .shrinker import Shrinker
from .waiter import Completion, Dial, Purpose, Transfer, Waiter

P = ParamSpec("P")
R = TypeVar("R")

IN_TROUBLE_PERIOD = 0.25
"""Seconds between rounds of maintenance while the backend is failing or full."""


def transition(
    method: Callable[Concatenate["PoolState", P], R],
) -> Callable[Concatenate["PoolState", P], R | None]:
    """Run a method under the lock, and then serve the waiters. None if it is put off or skipped."""

    def step(state: "PoolState", *args: Any) -> R:
        result = method(state, *args)  # type: ignore[call-arg]
        state._finish()
        return result

    @wraps(method)
    def run(state: "PoolState", *args: Any) -> R | None:
        return state.lock.run(step, state, *args)

    return cast("Callable[Concatenate[PoolState, P], R | None]", run)


def bound(limit: int | None) -> int:
    return sys.maxsize if limit is None else min(limit, sys.maxsize)


def _empty(lease: AnyLease) -> Connection | None:
    """Take a lease's connection in hand. Only the first of several attempts gets it."""
    connection: Connection | None = lease._connection
    lease._connection = None
    return connection


class PoolState:
    def __init__(
        self,
        config: Config,
        mobility: Mobility,
        jobs: Jobs,
        shield: Callable[..., Any] | None,
        share: BudgetShare | None,
    ) -> None:
        self.registry = registry = Registry(config, mobility, jobs)
        self.queue, self.flags, self._counts = registry.queue, registry.flags, registry.counts
        self.lock = PoolLock(self.queue.lock, shield)
        self.backend = backend = Backend(registry)
        self.limiter = limiter = Limiter(registry, backend, share)
        self._idle = idle = IdleSet(registry)
        self.dispatcher = Dispatcher(registry, backend, limiter, idle)
        self._replenisher = Replenisher(registry, backend, limiter, idle)
        self._shrinker = Shrinker(registry, backend, limiter, idle, self._replenisher)
        self._refusals = Refusals(registry, backend, limiter)
        self.closed = False  # read without the lock too
        self.last_pin_reason: str | None = None  # written by any holder, without the lock
        # Whether the pool has work for a timer that no shard's own covers. Read without the lock.
        self.needs_timer = bool(config.reservoir or config.leak_timeout)
        self._in_use = False  # a first caller has come, whose own dial counts towards `min_total`
        self._watches = False  # the timer runs for a backend in trouble
        self._early_turns = count(-(2**62))
        self._closers: list[Completion] = []  # callers of `close(wait=...)`
        self._size_noted = bool(config.max_total or config.budget) or config.max_size is None
        self._configure(config)

    def closed_error(self) -> PoolClosed:
        return PoolClosed(f"pool {self.registry.config.name!r} is closed")

    def _serve(self) -> None:
        shrinks = self._shrinker.active or self.backend.state == "full"
        owes = shrinks and self._shrinker.run()
        self.dispatcher.run(divert=owes or self.closed)

    def _finish(self) -> None:
        config, share = self.registry.config, self.limiter.share
        self._serve()
        self.dispatcher.start_clocks()
        if self.closed:
            self._tell_closers()
        elif config.min_total and self._in_use:
            self._replenisher.keep_total()
        if share is not None:
            self._shrinker.ask_budget()
        self.registry.jobs.maintain_every(inf if self.closed else self._maintenance_period())

    def _maintenance_period(self) -> float:
        config, backend = self.registry.config, self.backend
        usual = min(config.reap_interval, (config.leak_timeout or inf) / 4)
        # While callers wait, their own dials are the probes.
        self._watches = backend.state != "healthy" and (
            backend.full or ((self._watches or not self.queue.pending) and self._replenisher.probes)
        )
        if self._watches:
            return min(usual, IN_TROUBLE_PERIOD)
        return usual if self.needs_timer else inf

    # Acquiring

    @transition
    def request(self, waiter: Waiter) -> None:
        """Join the queue. A connection in the waiter's lease was rejected, or has expired."""
        shard = waiter.shard
        if self._drop_grant(waiter):  # it came before all who could have had that connection
            waiter.turn = waiter.turn or next(self._early_turns)
        if self.closed:
            waiter.refuse(self.closed_error())
            return
        newcomer, self._in_use = not waiter.turn, True
        self.registry.add_shard(shard)
        self.dispatcher.enqueue(waiter)
        if shard.idle_count:  # read after `enqueue` has flagged the shard
            newcomer = False  # at worst it waits for its own expired connections to close
            self.dispatcher.offer_idle(shard, expecting=False)
        self._serve()
        if waiter.state == WaiterState.QUEUED:
            self._judge(waiter, newcomer)

    @transition
    def look_again(self, waiter: Waiter) -> None:
        """For a waiter whose deadline, patience or pause has run out. An answer may come first."""
        self.backend.review()
        if waiter.state in (*IN_QUEUE, WaiterState.CHECKING):
            self._judge(waiter)
        if waiter.patient_until <= now():
            self.dispatcher.look_elsewhere(waiter)

    @transition
    def give_up(self, waiter: Waiter) -> None:
        """Leave, passing on any grant that neither the manager nor a cancel may have touched."""
        if waiter.state == WaiterState.DONE:
            return
        waiter.lease._claim()
        if waiter.state == WaiterState.CHECKING or waiter.lease._job is not None:
            self._drop_grant(waiter)
        connection = _empty(waiter.lease)
        waiter.leave()
        if connection is not None:
            self.dispatcher.place(waiter.shard, connection)

    @transition
    def check_failed(self, connection: Connection, silent_since: float | None) -> None:
        """If its ping, begun at `silent_since`, got no answer: what was idle shared its network."""
        self._counts["recycle_failures"] += 1
        self.backend.connection_lost(silently=silent_since is not None)
        if silent_since is not None:
            for each in self.registry.connections():
                if each.is_idle and each.idle_since <= silent_since and each is not connection:
                    each.retire()
            self._idle.reap_all()

    def _judge(self, waiter: Waiter, newcomer: bool = False, own: Failure | None = None) -> bool:
        """Refuse a waiter that is to fail. Says whether it was with a dial's error."""
        if (error := self._refusals.wait_or_fail(waiter, newcomer, own)) is None:
            return False
        if (failure := own or self.backend.failure) and error is failure.error:
            waiter.refuse(error, shared=own is None)
            return True
        self._shrinker.ask_budget(for_a_leaver=True)
        if isinstance(error, TooManyWaiters):
            self._counts["rejected"] += 1
        else:
            at_limit = waiter.timed_out_at_limit = waiter.state == WaiterState.QUEUED
            self._counts.update(timeouts=1, timeouts_at_limit=at_limit)
            self._drop_grant(waiter)
        waiter.refuse(error)
        return False

    def _drop_grant(self, waiter: Waiter) -> bool:
        if (connection := _empty(waiter.lease)) is not None:
            self._idle.schedule_close(waiter.shard, connection)
        return connection is not None

    # Returning

    @transition
    def put_back(self, lease: AnyLease) -> bool:
        """Take back a clean connection; or say True, if it must be detached and offered again."""
        shard, connection = lease._shard, lease._connection
        if connection is None:
            return False
        if self.registry.mobility.hooked and self.dispatcher.must_detach(shard, connection):
            return True
        lease._connection = None
        self.dispatcher.place(shard, connection)
        return False

    @transition
    def settle(self, shard: Shard) -> None:
        """Follow up a lock-free return that raced with a waiter or a close."""
        if self.closed:
            self._idle.reap(shard)
            self._idle.reap_ring()
        self.dispatcher.offer_idle(shard, expecting=True)

    @transition
    def discard(self, lease: AnyLease, why: str | None, completion: Completion | None) -> None:
        """`why` is "poisoned" or "reset_failed", if either is the reason."""
        if (connection := _empty(lease)) is not None:
            self._counts.update(poisoned=why == "poisoned", reset_failures=why == "reset_failed")
            connection.closed_as = why or connection.closed_as
            self._idle.schedule_close(lease._shard, connection, None, completion)

    @transition
    def outdated(self, connection: Connection, error: BaseException, alone: bool) -> None:
        if alone:
            connection.retire()
        elif connection.generation == self.flags.generation:  # else they have been replaced
            self.flags.generation += self.backend.is_worth_replacing(connection, error)

    @transition
    def give_away(self, lease: AnyLease, leaked: bool) -> bool:
        """Stop answering for a connection, without closing it."""
        if (connection := _empty(lease)) is None:
            return False
        self._counts["leaked"] += leaked
        self.limiter.release(connection)
        self.registry.shrink(lease._shard)
        return True

    # The ends of background jobs

    @transition
    def dialled(
        self, dial: Dial, conn: object, socket: Identity | None, fast_path: FastPath | None
    ) -> None:
        connection, waiter, shard = self.limiter.admit(dial, conn), dial.waiter, dial.shard
        self.backend.dial_succeeded(dial)
        self._idle.keep_one(True)  # there may now be enough for all
        connection.socket = socket
        connection.set_fast_path(fast_path)
        if shard.loop is None:
            connection.keep_alive()
        if shard.size > shard.max_size:  # it has been resized
            connection.retire("yielded")
        usable = self.flags.usable(connection, now())
        if usable and waiter is not None:
            # A dial that began before this caller came may predate a restart, so it is checked.
            own = dial.purpose is Purpose.CALLER
            waiter.grant(connection, WaiterState.DIALLED if own else WaiterState.GRANTED)
        else:
            self._requeue(dial)
            self.dispatcher.place(shard, connection)
        if usable and dial.purpose is Purpose.REFILL:
            self._replenisher.refill(shard)
        self._note_size()

    @transition
    def dial_failed(self, dial: Dial, failure: Failure) -> bool:
        """Refund a dial. Says whether its error is one that nobody would otherwise hear of."""
        if dial.ended:
            return False
        backend, waiter, told = self.backend, dial.waiter, dial.purpose is Purpose.WARM
        self.limiter.refund(dial, failure.error)
        failure = backend.dial_failed(dial, failure)
        if not failure.retryable:  # `wait` is about to raise it, and needs no more tries
            self._replenisher.stop_awaiting()
        speaks_for_all = backend.failure is failure and backend.in_trouble
        self._requeue(dial)
        if waiter and dial.purpose is Purpose.CALLER and not self.dispatcher.steal_for(waiter):
            told = self._judge(waiter, own=failure)
            if not (told or backend.paced or backend.will_retry(failure)):
                backend.pause()  # it waits for a return, which another dial would only outrun
        if speaks_for_all:
            self._serve()  # first, what is idle
            for shard in self.registry.shards():
                hopeless = shard.waiting and self._refusals.is_hopeless(shard, failure)
                for other in self.queue.all_in(shard):
                    if other is not waiter and (hopeless or not other.queues):
                        told |= self._judge(other)
        return not told and backend.is_quiet()

    @transition
    def dial_called_off(self, dial: Dial, error: BaseException | None) -> None:
        """With no `error`, its place in the budget proved to be another process's."""
        if dial.ended:
            return
        self.limiter.refund(dial, error)
        if (waiter := dial.waiter) is None:
            return
        if error is not None and waiter.own_dial:
            waiter.refuse(error)
            return
        self._requeue(dial)
        self._serve()
        if waiter.state == WaiterState.QUEUED:
            self._judge(waiter, newcomer=error is None and not waiter.waits)

    @transition
    def detached(
        self, shard: Shard, connection: Connection, transfer: Transfer | None, intact: bool
    ) -> None:
        if intact:
            self._requeue(transfer)
            self.dispatcher.place(shard, connection)
        else:
            self._idle.schedule_close(shard, connection, transfer)

    @transition
    def disconnected(
        self, connection: Connection, transfer: Transfer | None, completion: Completion | None
    ) -> None:
        if connection.state == ConnectionState.GONE:
            return
        self.limiter.release(connection)
        self.backend.connection_closed(for_others=connection.number == self._shrinker.given_up)
        self._requeue(transfer)
        if self.closed:  # first, as a `close()` that sees `completion` done asks at once
            self._tell_closers()
        if completion is not None:
            completion.finish_one(self.lock)

    def _requeue(self, source: Dial | Transfer | None) -> None:
        if source is not None and source.waiter is not None:
            self.dispatcher.enqueue(source.waiter)

    def _note_size(self) -> None:
        """Say once that the pool has outgrown `max_size`, which is often taken for a total."""
        most = self.registry.config.max_size
        if self._size_noted or most is None or self.registry.open <= most:
            return
        states = ConnectionState.IDLE, ConnectionState.LEASED
        if sum(each.state in states for each in self.registry.connections()) > most:
            self._size_noted = True
            text = f"it has more than max_size={most} connections, as that is a limit per thread"
            self.backend.reports.append(Report(f"{text}; set max_total to limit the process", None))

    # Upkeep

    @transition
    def warm(self, shard: Shard, context: Context) -> Dial | bool | None:
        """`Replenisher.warm`; or None, if the next step must wait for the pace."""
        self._in_use = True
        self._idle.reap(shard)
        self.backend.review()
        step = not self.closed and self._replenisher.warm(shard, context)
        short = shard.idle_count < self.registry.config.min_idle and not self.queue.queued
        paced = short and not shard.ended and self.limiter.obstacle(shard) is Obstacle.BACKEND
        return None if paced and not step else step

    @transition
    def warm_timed_out(self) -> Exception:
        self._counts["timeouts"] += 1
        return self._refusals.timeout("dialling")

    @transition
    def await_total(self, since: float, deadline: float) -> bool | BaseException:
        """Whether `min_total` connections are open; or the error that says they will not be."""
        failure, self._in_use = self.backend.failure, True
        self.backend.wanted()
        # A dial that began before the call may have used a login that has since been put right.
        if failure is not None and not failure.retryable and self.backend.failed_start >= since:
            return failure.error
        if (ready := self._replenisher.await_total()) or now() < deadline:
            return ready
        return self._refusals.not_ready()

    @transition
    def reap(self, shard: Shard) -> None:
        """Close what has expired in a shard, and refill it."""
        self._idle.reap(shard)
        self.dispatcher.offer_idle(shard, expecting=False)
        if not self.closed and self.registry.config.min_idle:
            self._replenisher.refill(shard)

    @transition
    def maintain(self) -> None:
        """A round of the pool's own timer: all the upkeep that is no running shard's."""
        if self.closed:
            return
        self.backend.review()
        self._idle.keep_one(True)
        self._replenisher.retire_surplus()
        if self.backend.full:
            self._shrinker.make_way()
        elif self.registry.config.min_total:
            self._idle.reap_all()
        else:
            for shard in list(self._idle.orphaned):
                self._idle.reap(shard)
            self._idle.reap_ring()
        self._replenisher.probe()

    # Limits

    @transition
    def demand(self) -> Demand:
        self._idle.keep_one(True)
        return self._shrinker.demand()

    @transition
    def meet(self, target: float) -> None:
        self._shrinker.meet(target)

    @transition
    def resize(self, change: Callable[[], Config]) -> None:
        """`change` is ours, and raises before anything is changed."""
        self._configure(change())
        for shard in self.registry.shards():
            self._fit(shard)

    def _configure(self, config: Config) -> None:
        self.registry.config = config
        self.queue.max_waiters = bound(config.max_waiters)
        self.flags.max_uses = min(config.max_uses or inf, 2**63)
        self.needs_timer |= bool(config.min_total)
        self._shrinker.run()

    def _fit(self, shard: Shard) -> None:
        if shard is not self._replenisher.common:
            shard.max_size = bound(self.registry.config.max_size)
            shard.min_idle = self._idle.kept
            self._idle.trim(shard)

    # Lifecycle

    @transition
    def add_shard(self, shard: Shard) -> None:
        self._fit(shard)  # in case of a resize since it was made
        self.registry.add_shard(shard)

    @transition
    def add_common_shard(self, shard: Shard) -> None:
        shard.ended, shard.owner, shard.max_size = True, 0, sys.maxsize
        self._replenisher.common = self._replenisher.common or shard

    @transition
    def end_shard(self, shard: Shard, dead: bool) -> None:
        """Retire a shard; `dead` if its waiters can never wake."""
        connections = self._idle.pop_all(shard)
        shard.ended = True
        self.registry.add_shard(shard)  # as its loop no longer keeps it
        if dead:
            self._refuse_waiters(shard)
        for connection in connections:
            self._idle.push(shard, connection)
        self.dispatcher.offer_idle(shard, expecting=True)
        self.registry.forget_if_spent(shard)
        self.needs_timer |= bool(shard.size) and self.registry.mobility.movable

    @transition
    def invalidate(self) -> None:
        self.flags.generation += 1

    @transition
    def drain(self, own: Shard | None, prompt: Completion | None) -> None:
        """Invalidate, and close what is idle. `prompt` follows what needs no other loop."""
        self._idle.close_all(own, prompt)

    @transition
    def close(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        """Drain for good. `whole` follows every close."""
        self.closed = self.flags.busy = True
        self.backend.forget_failure()
        for shard in self.registry.shards():
            self._refuse_waiters(shard)
        self._idle.close_all(own, prompt)
        if whole is not None:
            whole.pending += 1
            self._closers.append(whole)

    def _refuse_waiters(self, shard: Shard) -> None:
        while (waiter := self.queue.first_in(shard)) is not None:
            waiter.refuse(self.closed_error())

    def _tell_closers(self) -> None:
        if not self.limiter.in_use:
            if self.limiter.share is not None:
                self.limiter.share.leave()
            while self._closers:
                self._closers.pop().finish_one(self.lock)

    def read(self, question: Callable[[], R]) -> R:
        """Ask what changes nothing: under the lock, or without where that cannot be taken."""
        answer = self.lock.run(question)
        return question() if answer is None else answer

    def metrics(self) -> Metrics:
        return self.read(lambda: self.registry.metrics(self.backend.state))
