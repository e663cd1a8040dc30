"""The transitions that a caller makes, from its acquire to its return."""

from .._engine import now
from .._engine.states import IN_QUEUE, WaiterState
from .connection import Connection
from .parts import Parts, transition
from .shard import AnyLease, Purpose, Shard, Transfer
from .waiter import CLOSE_WAIT, Completion, Waiter


def _empty(lease: AnyLease) -> Connection | None:
    """Take a lease's connection in hand. Only the first of several attempts gets it."""
    connection: Connection | None = lease._connection
    lease._connection = None
    return connection


class Callers(Parts):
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
        self._wait_or_refuse(waiter, newcomer)
        return None

    def _wait_or_refuse(self, waiter: Waiter, newcomer: bool) -> None:
        shard = waiter.shard
        self._dispatcher.run()
        if waiter.state != WaiterState.QUEUED:
            return
        obstacle = self.dialer.obstacle(shard)
        queued, most = self.queue.queued, self.queue.max_waiters
        place_is_coming = queued <= self.registry.closing and shard.size < shard.max_size
        place_is_coming |= obstacle == "backend" or (
            obstacle == "budget" and not self.registry.open
        )
        if (newcomer and not waiter.queues and not place_is_coming) or waiter.deadline <= now():
            self._time_out(waiter)
        elif newcomer and queued > most and not self._fallback.answer_is_near(waiter):
            self._shrinker.ask_budget(for_a_leaver=True)
            self._stats.count("rejected")
            waiter.refuse(self.refusals.too_many(shard))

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
        """Leave, passing on any grant that neither the manager nor a cancel may have touched."""
        if waiter.state == WaiterState.DONE:
            return
        waiter.lease._claim()
        if waiter.state == WaiterState.CHECKING or waiter.lease._job is not None:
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
        self._shrinker.ask_budget(for_a_leaver=True)
        at_limit = waiter.timed_out_at_limit = waiter.state == WaiterState.QUEUED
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
            if poisoned:
                self._stats.count("poisoned")
                connection.closed_as = "poisoned"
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
