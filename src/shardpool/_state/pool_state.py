"""A pool's transitions. Each runs whole under the pool's lock, and does no I/O."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import count
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._config import Config
from .._engine import Ring, SharedFlags, WaitQueue, now
from .._engine.states import IN_QUEUE, ConnectionState, WaiterState
from .._metrics import Metrics
from .._runtime.sockets import Identity
from .connection import Checkout, Connection, Mobility
from .dialer import Dialer
from .dispatch import STAND_BY, Dispatcher
from .fallback import Fallback
from .health import Failure
from .idle import IdleSet
from .limiter import BudgetShare, Claim, Limiter
from .lock import PoolLock
from .refill import Refiller, idle_limit
from .refusals import Refusals
from .registry import Registry
from .shard import AnyLease, Dial, Jobs, Purpose, Shard, Transfer
from .shrinker import Shrinker
from .siblings import Siblings
from .stats import Stats
from .waiter import CLOSE_WAIT, PATIENCE, Completion, Waiter
from .watch import Watch

P = ParamSpec("P")
R = TypeVar("R")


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


def _bound(limit: int | None) -> int:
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
        ring: Ring | None,
        jobs: Jobs,
        shield: Callable[..., Any] | None,
        share: BudgetShare | None = None,
    ) -> None:
        self.queue = queue = WaitQueue[Waiter](_bound(config.max_waiters), Metrics.WAIT_BOUNDS)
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
        self._shrinker = Shrinker(queue, self._limiter, dialer, idle, self._refiller, registry)
        self.refusals = Refusals(config, dialer, registry, share)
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
        self._shrinker.run()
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

    # Acquiring

    @transition
    def request(self, waiter: Waiter) -> None:
        """Join the queue. A connection in the waiter's lease was rejected, or has expired."""
        shard = waiter.shard
        if self._drop_grant(waiter):  # it came before all who could have had that connection
            waiter.turn = waiter.turn or next(self._early_turns)
        if self.closed:
            return waiter.refuse(self.refusals.closed())
        newcomer, self._refiller.in_use = not waiter.turn, True
        self.registry.add_shard(shard)
        self._dispatcher.enqueue(waiter)
        if shard.idle_count:  # read after `enqueue` has flagged the shard
            newcomer = False  # at worst it waits for its own expired connections to close
            self._dispatcher.offer_idle(shard, dialling=False)
        self._dispatcher.run()
        if waiter.state != WaiterState.QUEUED:
            return None
        self._shrinker.ask_budget()
        obstacle = self.dialer.obstacle(shard)
        queued, most = self.queue.queued, self.queue.max_waiters
        place_is_coming = queued <= self.registry.closing and shard.size < shard.max_size
        place_is_coming |= obstacle == "backend" or (
            obstacle == "budget" and not self.registry.open
        )
        if (newcomer and not waiter.queues and not place_is_coming) or waiter.deadline <= now():
            self._time_out(waiter)
        elif newcomer and queued > most and not self._fallback.answer_is_near(waiter):
            self._stats.count("rejected")
            waiter.refuse(self.refusals.too_many(shard))
        return None

    @transition
    def look_again(self, waiter: Waiter) -> None:
        """Start any paced dial that is due, and stop relying on what is taking too long."""
        self.dialer.review()
        self._fallback.review_hang()
        if waiter.patient_until > now():
            return
        source = waiter.source
        if waiter.state == WaiterState.QUEUED:
            if self.dialer.obstacle(waiter.shard) == "backend":
                waiter.patient_until = now() + CLOSE_WAIT
            else:
                self._time_out(waiter)
        elif isinstance(source, Transfer) or (source and source.purpose is Purpose.SPARE):
            waiter.takes_spare = False
            self._dispatcher.enqueue(waiter)
        else:
            self._fallback.look_again(waiter)

    @transition
    def time_out(self, waiter: Waiter) -> None:
        """Refuse with `PoolTimeout`, unless an answer has come first."""
        if waiter.state in (*IN_QUEUE, WaiterState.CHECKING):
            self._time_out(waiter)

    @transition
    def give_up(self, waiter: Waiter) -> None:
        """Leave, passing on any grant that the manager has not touched."""
        if waiter.state == WaiterState.DONE:
            return
        waiter.lease._claim()
        if waiter.state == WaiterState.CHECKING:
            self._drop_grant(waiter)
        connection = _empty(waiter.lease)
        waiter.leave()
        if connection is not None:
            self._dispatcher.place(waiter.shard, connection)

    @transition
    def count(self, counter: str) -> None:
        self._stats.count(counter)

    @transition
    def check_failed(self, connection: Connection, silent_since: float | None) -> None:
        self._stats.count("recycle_failures")
        self._fallback.connection_lost()
        if silent_since is not None:
            self._siblings.of_silent(connection, silent_since)

    def _drop_grant(self, waiter: Waiter) -> bool:
        if (connection := _empty(waiter.lease)) is not None:
            self._idle.schedule_close(waiter.shard, connection)
        return connection is not None

    def _time_out(self, waiter: Waiter) -> None:
        if (error := self._fallback.explains_timeout(waiter)) is not None:
            return waiter.refuse(error, shared=True)
        at_limit = waiter.state == WaiterState.QUEUED
        self._stats.count("timeouts")
        self._stats.count("timeouts_at_limit", at_limit)
        phase, others = self.refusals.phase(waiter), self.queue.queued - at_limit
        self._drop_grant(waiter)
        return waiter.refuse(self.refusals.timeout(phase, parked=self._idle.parked, waiting=others))

    # Returning

    @transition
    def put_back(self, lease: AnyLease) -> bool:
        """Take back a clean connection; or say True, if it must be detached and offered again."""
        shard, connection = lease._shard, lease._connection
        if connection is None:
            return False
        if self._mobility.hooked and self._dispatcher.must_detach(shard, connection):
            return True
        lease._connection = None
        self._dispatcher.place(shard, connection)
        return False

    @transition
    def settle(self, shard: Shard) -> None:
        """Follow up a lock-free return that raced with a waiter or a close."""
        if self.closed:
            self._idle.reap(shard)
            self._idle.reap_ring()
        self._dispatcher.offer_idle(shard, dialling=True)

    @transition
    def discard(self, lease: AnyLease, poisoned: bool, completion: Completion | None) -> None:
        if (connection := _empty(lease)) is not None:
            self._stats.count("poisoned", poisoned)
            self._idle.schedule_close(lease._shard, connection, None, completion)

    @transition
    def outdated(self, connection: Connection, error: BaseException, alone: bool) -> None:
        if alone:
            connection.retire()
        else:
            self._siblings.of_outdated(connection, error)

    @transition
    def give_away(self, lease: AnyLease, leaked: bool) -> bool:
        """Stop answering for a connection, without closing it."""
        if (connection := _empty(lease)) is None:
            return False
        self._stats.count("leaked", leaked)
        self.registry.remove(connection)
        self.registry.shrink(lease._shard)
        return True

    # The ends of background jobs

    @transition
    def dialled(self, dial: Dial, conn: object, socket: Identity | None = None) -> bool:
        """Admit a new connection. Says True, once, if the pool has outgrown `max_size`."""
        connection, waiter = self.dialer.succeeded(dial, conn), dial.waiter
        connection.socket = socket
        if not self._mobility.on_loops:
            connection.pin()
        if dial.shard.size > dial.shard.max_size:  # it has been resized
            connection.retire("yielded")
        self._tell_warmers(dial, None)
        usable = self.flags.usable(connection, now())
        if usable and waiter is not None:
            # A dial that began before this caller came may predate a restart, so it is checked.
            own = dial.purpose is Purpose.CALLER
            waiter.grant(connection, WaiterState.DIALLED if own else WaiterState.GRANTED)
        else:
            self._requeue(dial)
            self._dispatcher.place(dial.shard, connection)
        if usable and dial.purpose is Purpose.REFILL:
            self._refiller.refill(dial.shard)
        return self._outgrew_max_size()

    @transition
    def dial_failed(self, dial: Dial, failure: Failure) -> bool:
        """Refund a dial. Says whether its error is one that nobody would otherwise hear of."""
        if dial not in dial.shard.dials:
            return False
        seen = bool(dial.warmers)
        self._watch.last_shard = None if self._mobility.on_loops else dial.shard
        self._tell_warmers(dial, failure.error)
        seen |= self._fallback.dial_failed(dial, self.dialer.failed(dial, failure))
        return not seen and self.dialer.health.is_unremarked()

    @transition
    def dial_called_off(self, dial: Dial, error: BaseException) -> None:
        if dial not in dial.shard.dials:
            return
        self._tell_warmers(dial, error)
        self.dialer.called_off(dial)
        if dial.waiter is not None and dial.waiter.has_own_dial:
            dial.waiter.refuse(error)
        self._requeue(dial)

    @transition
    def detached(
        self, shard: Shard, connection: Connection, transfer: Transfer | None, intact: bool
    ) -> None:
        if intact:
            self._requeue(transfer)
            self._dispatcher.place(shard, connection)
        else:
            self._idle.schedule_close(shard, connection, transfer)

    @transition
    def disconnected(
        self, connection: Connection, transfer: Transfer | None, completion: Completion | None
    ) -> None:
        if connection.state == ConnectionState.GONE:
            return
        self.registry.remove(connection)
        self._watch.closed(connection)
        self._requeue(transfer)
        self._tell_closers()  # first, as a `close()` that sees `completion` done asks at once
        if completion is not None:
            completion.finish_one(self.lock)

    def _requeue(self, source: Dial | Transfer | None) -> None:
        if source is not None and source.waiter is not None:
            self._dispatcher.enqueue(source.waiter)

    def _tell_warmers(self, dial: Dial, error: BaseException | None) -> None:
        while dial.warmers:
            dial.warmers.pop().finish_one(self.lock, error)

    def _outgrew_max_size(self) -> bool:
        most = self.config.max_size
        if self._size_noted or most is None or self.registry.open <= most:
            return False
        states = ConnectionState.IDLE, ConnectionState.LEASED
        self._size_noted = sum(each.state in states for each in self.registry.connections()) > most
        return self._size_noted

    # Upkeep

    @transition
    def warm(self, shard: Shard, completion: Completion) -> bool:
        """Take one step towards `min_idle`, and say whether there was one to take."""
        self._refiller.in_use = True
        self._idle.reap(shard)
        return not self.closed and self._refiller.warm(shard, completion)

    @transition
    def warm_awaits_pace(self, shard: Shard) -> bool:
        short = shard.idle_count < self.config.min_idle and not self.queue.queued
        return short and not shard.ended and self.dialer.obstacle(shard) == "backend"

    @transition
    def warm_timed_out(self, shard: Shard) -> Exception:
        shard.top_up = None  # the next call dials afresh
        self._stats.count("timeouts")
        return self.refusals.timeout(
            "dialling", parked=self._idle.parked, waiting=self.queue.queued
        )

    @transition
    def reap(self, shard: Shard) -> None:
        """Close what has expired in a shard, and refill it."""
        if self._refiller.common is None:
            self._refiller.retire_surplus()
        self._idle.reap(shard)
        self._dispatcher.offer_idle(shard, dialling=False)
        if now() >= shard.refill_after and not (self.closed or self.dialer.health.full):
            self._refiller.refill(shard)

    @transition
    def reap_common(self) -> None:
        """Close what has expired among the connections that no running shard owns."""
        self._refiller.retire_surplus()
        for shard in list(self._idle.orphaned):
            self._idle.reap(shard)
        self._idle.reap_ring()

    @transition
    def watch(self) -> None:
        if not self.closed:
            self._watch.look()

    @transition
    def overdue(self, longer_than: float) -> list[Checkout]:
        """The leases held for too long, each reported once."""
        overdue, cutoff = [], now() - longer_than
        for connection in self.registry.connections():
            checkout, held = connection.checkout, connection.state == ConnectionState.LEASED
            if held and checkout and checkout.uses == connection.uses and checkout.since <= cutoff:
                connection.checkout = None
                overdue.append(checkout)
        return overdue

    # Limits

    @transition
    def claim(self) -> Claim:
        return self._shrinker.claim()

    @transition
    def meet(self, target: float) -> None:
        self._shrinker.target = target

    @transition
    def await_total(self, since: float) -> bool | BaseException:
        """Whether `min_total` connections are open; or the error that says they will not be."""
        health, self._refiller.in_use = self.dialer.health, True
        if (
            health.failure is not None
            and not health.failure.retryable
            and health.failed_at >= since
        ):
            self._refiller.awaited_until = -inf
            return health.failure.error
        ready = self._refiller.open >= self.config.min_total
        self._refiller.awaited_until = -inf if ready else now() + PATIENCE
        return ready

    @transition
    def total_timed_out(self) -> Exception:
        self._refiller.awaited_until = -inf
        phase = self.refusals.not_ready(self._refiller.open)
        return self.refusals.timeout(phase, parked=self._idle.parked, waiting=self.queue.queued)

    @transition
    def resize(self, change: Callable[[Config], Config]) -> None:
        """`change` is ours, and raises before anything is changed."""
        config = change(self.config)
        parts = self.dialer, self.refusals, self._limiter, self._idle, self._refiller, self._watch
        for part in (self, *parts):
            part.config = config
        self.queue.max_waiters = _bound(config.max_waiters)
        self.flags.idle_timeout, self._watch.sheds = idle_limit(config), False
        for shard in self.registry.shards():
            self._fit(shard)

    def _fit(self, shard: Shard) -> None:
        if shard is not self._refiller.common:
            shard.max_size = _bound(self.config.max_size)
            shard.min_idle = _bound(self.config.min_idle)
            self._idle.trim(shard)

    # Lifecycle

    @transition
    def add_shard(self, shard: Shard) -> None:
        self._fit(shard)  # in case of a resize since it was made
        self.registry.add_shard(shard)

    @transition
    def add_common_shard(self, shard: Shard) -> None:
        shard.ended, shard.owner, shard.max_size = True, 0, sys.maxsize
        self._refiller.common = self._refiller.common or shard

    @transition
    def end_shard(self, shard: Shard, dead: bool) -> bool:
        """Retire a shard; `dead` if its waiters can never wake. Says if it still owns anything."""
        connections = self._idle.pop_all(shard)
        shard.ended = True
        self.registry.add_shard(shard)  # as its loop no longer keeps it
        if dead:
            self._refuse_waiters(shard)
        for connection in connections:
            self._idle.push(shard, connection)
        self._dispatcher.offer_idle(shard, dialling=True)
        self.registry.forget_if_spent(shard)
        return bool(shard.size)

    @transition
    def invalidate(self) -> None:
        self.flags.generation += 1

    @transition
    def drain(self, own: Shard | None, prompt: Completion | None) -> None:
        """Invalidate, and close what is idle. `prompt` follows what needs no other loop."""
        self._drain(own, prompt)

    @transition
    def close(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        """Drain for good. `whole` follows every close."""
        self.start_closed()
        self.dialer.health.failure = None  # its traceback holds a caller's frames
        for shard in self.registry.shards():
            self._refuse_waiters(shard)
            for dial in shard.dials:
                self._tell_warmers(dial, self.refusals.closed())
        self._drain(own, prompt)
        if whole is not None:
            whole.pending += 1
            self._closers.append(whole)

    def start_closed(self) -> None:
        """Needs the lock, unless no other thread has seen this pool yet."""
        self._dispatcher.closed = self.flags.busy = True

    def _refuse_waiters(self, shard: Shard) -> None:
        while (waiter := self.queue.first_in(shard)) is not None:
            waiter.refuse(self.refusals.closed())

    def _drain(self, own: Shard | None, prompt: Completion | None) -> None:
        self.flags.generation += 1
        for shard in self.registry.shards():
            for connection in self._idle.pop_all(shard):
                at_hand = shard is own or self._mobility.portable(connection)
                self._idle.schedule_close(shard, connection, None, prompt if at_hand else None)
        self._idle.reap_ring(prompt)

    def metrics(self) -> Metrics:
        """No transition: it changes nothing. Where the lock cannot be taken, it does without."""

        def read() -> Metrics:
            shards, backend = self.registry.shards(), self.dialer.health.state
            return self._stats.metrics(shards, self.queue, self._idle.parked, backend)

        return self.lock.run(read) or read()
