"""A pool's transitions, with those of `Callers`. Each runs whole under its lock, with no I/O."""

import sys
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from .._config import Config
from .._engine import now
from .._engine.states import ConnectionState, WaiterState
from .._manager import FastPath
from .._metrics import Metrics
from .._runtime.sockets import Identity
from .._runtime.stacks import Stack
from .callers import Callers
from .connection import Connection
from .health import Failure
from .limiter import Claim
from .parts import bound, transition
from .refill import idle_limit
from .shard import Dial, Purpose, Shard, Transfer
from .waiter import PATIENCE, Completion


class Leased(NamedTuple):
    """What a pool knows of one lease."""

    pool: str
    since: float
    shard: Shard
    task: Any  # a task, a `WeakTask` or None
    pinned: str | None
    taken_at: Stack | None


class PoolState(Callers):
    # The ends of background jobs

    @transition
    def dialled(
        self,
        dial: Dial,
        conn: object,
        socket: Identity | None = None,
        fast_path: FastPath | None = None,
    ) -> bool:
        """Admit a new connection. Says True, once, if the pool has outgrown `max_size`."""
        connection, waiter = self.dialer.succeeded(dial, conn), dial.waiter
        connection.socket = socket
        connection.set_fast_path(fast_path)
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
    def dial_denied(self, dial: Dial) -> None:
        """Refund a dial whose place in the budget proved to be another process's."""
        self._tell_warmers(dial, None)
        self.dialer.called_off(dial)
        if (waiter := dial.waiter) is not None:
            self._dispatcher.enqueue(waiter)
            self._wait_or_refuse(waiter, newcomer=not waiter.waits)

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
        self._idle.reap_all()  # what has been retired does not count
        ready = self._refiller.open >= self.config.min_total
        self._refiller.awaited_until = -inf if ready else now() + PATIENCE
        return ready

    @transition
    def total_timed_out(self) -> Exception | None:
        self._refiller.awaited_until = -inf
        if self._refiller.open >= self.config.min_total:
            return None
        phase = self.refusals.not_ready(self._refiller.open)
        return self.refusals.timeout(phase, parked=self._idle.parked, waiting=self.queue.queued)

    @transition
    def resize(self, change: Callable[[Config], Config]) -> None:
        """`change` is ours, and raises before anything is changed."""
        config = change(self.config)
        parts = self.dialer, self.refusals, self._limiter, self._idle, self._refiller, self._watch
        for part in (self, *parts):
            part.config = config
        self.queue.max_waiters = bound(config.max_waiters)
        self.flags.idle_timeout, self._watch.sheds = idle_limit(config), False
        for shard in self.registry.shards():
            self._fit(shard)

    def _fit(self, shard: Shard) -> None:
        if shard is not self._refiller.common:
            shard.max_size = bound(self.config.max_size)
            shard.min_idle = bound(self.config.min_idle)
            self._idle.trim(shard)

    # Lifecycle

    @transition
    def add_shard(self, shard: Shard) -> None:
        self._fit(shard)  # in case of a resize since it was made
        self.registry.add_shard(shard)

    @transition
    def adopt_shard(self, owner: int) -> Shard | None:
        """Give a new thread the shard that ended last, if all it owns is one idle connection."""
        shard = next(reversed(self._idle.orphaned), None)
        if shard is None or shard.owner or shard is self._refiller.common or self.flags.busy:
            return None
        if not shard.size == len(shard.idle) == 1:
            return None
        shard.ended, shard.owner = False, owner
        shard.push(*self._idle.pop_all(shard))
        self._stats.count("stolen")
        return shard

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

    def leases(self) -> list[Leased]:
        """Like `metrics`, it changes nothing. Hits go on meanwhile, as they take no lock."""

        def read() -> Iterator[Leased]:
            for each in self.registry.snapshot():
                uses, shard = each.uses, self.registry.shard(each.home)
                if each.state == ConnectionState.LEASED and shard is not None:
                    use, stack = each.taken_at
                    details = each.task, each.pin_reason, stack if use == uses else None
                    lease = Leased(self.config.name, each.leased_at, shard, *details)
                    if each.uses == uses:  # else it has changed hands as we read
                        yield lease

        leases: list[Leased] | None = self.lock.run(list, read())
        return list(read()) if leases is None else leases

    def metrics(self) -> Metrics:
        """No transition: it changes nothing. Where the lock cannot be taken, it does without."""

        def read() -> Metrics:
            shards, backend = self.registry.shards(), self.dialer.health.state
            connections = self.registry.snapshot()
            return self._stats.metrics(shards, connections, self.queue, self._idle.parked, backend)

        return self.lock.run(read) or read()
