"""Where connections are kept when nobody has them, and how they leave for a close."""

import sys
from collections import OrderedDict

from .._engine import now
from .._engine.states import ConnectionState
from .connection import Connection, Form
from .registry import Registry
from .shard import Shard
from .waiter import Completion, Transfer


class IdleSet:
    """The shards' idle stacks and the reservoir's ring. Guarded by the pool's lock.

    A connection that is passed in or returned is *in hand*: charged to a shard, but on no stack.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry, self._ring = registry, registry.ring
        self._flags, self._mobility = registry.flags, registry.mobility
        reservoir = registry.config.reservoir
        self._lazy = self._keeps_one = reservoir is not None and reservoir._lazy
        # Whether a steal comes before a dial. Not on loops, where it waits for the other loop.
        self.steals_first = self._lazy and not self._mobility.on_loops
        # The shards whose `idle` is not empty, longest first: those that run, by id so that a
        # dropped loop can take its own with it, and those that have ended.
        self._stocked: OrderedDict[int, None] = OrderedDict()
        self.orphaned: OrderedDict[Shard, None] = OrderedDict()

    @property
    def empty(self) -> bool:
        """Of all but the shards' caches."""
        return not (self._stocked or self.orphaned or self._registry.parked)

    @property
    def kept(self) -> int:
        """How many idle connections a shard keeps before it parks any."""
        return min(max(self._registry.config.min_idle, int(self._keeps_one)), sys.maxsize)

    def keep_one(self, keep: bool) -> None:
        """With a lazy reservoir, have each shard keep a connection, or cease to.

        The ring lends its connections in turn, so none goes idle while every return is parked.
        """
        if self._lazy and keep != self._keeps_one:
            self._keeps_one = keep
            for shard in self._registry.shards():
                shard.min_idle = self.kept

    def collect(self, shard: Shard) -> None:
        """Bring the shard's lock-free cache onto its idle stack."""
        shard.drain()
        if shard.idle and shard.ended:
            self.orphaned[shard] = None
        elif shard.idle:
            self._stocked[shard.id] = None

    def pop(self, shard: Shard, index: int = -1) -> Connection | None:
        """Take the shard's newest usable idle connection (its oldest, with index 0)."""
        while shard.idle:
            connection = shard.idle.pop(index)
            if not shard.idle:
                self._unlist(shard)
            if self._flags.usable(connection, now()):
                return connection
            self.schedule_close(shard, connection)
        return None

    def pop_all(self, shard: Shard) -> list[Connection]:
        """Empty the shard's idle stack, oldest first."""
        shard.drain()
        connections = shard.idle.copy()
        shard.idle.clear()
        self._unlist(shard)
        return connections

    def pop_common(self, shard: Shard) -> Connection | None:
        """Take the reservoir's oldest, or one that an ended shard left. The caller grows."""
        while self._ring is not None and (connection := self._ring.pop()) is not None:
            if self._flags.usable(connection, now()):
                connection.move_to(shard.id)
                self._registry.counts["unparked"] += connection.opener != shard.id
                return connection  # type: ignore[no-any-return]
            self.schedule_close(None, connection)
        while self.orphaned:
            source = next(reversed(self.orphaned))
            if (connection := self.pop(source)) is not None:
                self.move(connection, shard)
                self._registry.shrink(source)
                self._registry.counts["stolen"] += 1
                return connection
        return None

    def steal(self, *, from_caches: bool) -> tuple[Shard, Connection] | None:
        """Take the connection that has been idle longest in a running shard."""
        while self._stocked:
            if (shard := self._registry.shard(key := next(iter(self._stocked)))) is None:
                del self._stocked[key]  # its loop is being collected
            elif (connection := self.pop(shard, 0)) is not None:
                return shard, connection
        if not from_caches:
            return None
        for owner in self._registry.owners():
            self.collect(owner)
        return self.steal(from_caches=False)

    def close_one(self, counter: str) -> bool:
        """Close an idle connection, the one least likely to be missed. False if there is none."""
        shard: Shard | None = None
        connection = None if self._ring is None else self._ring.pop()
        while connection is None and self.orphaned:
            connection = self.pop(shard := next(iter(self.orphaned)), 0)
        if connection is None:
            if (stolen := self.steal(from_caches=True)) is None:
                return False
            shard, connection = stolen
        connection.retire(counter)
        self.schedule_close(shard, connection)
        return True

    def trim(self, shard: Shard) -> None:
        """Bring a shard down to its `max_size`: at once if it can, and else as leases end."""
        self.collect(shard)
        while shard.size > shard.max_size and (connection := self.pop(shard, 0)) is not None:
            connection.retire("yielded")
            self.schedule_close(shard, connection)
        if shard.size > shard.max_size:
            own = [each for each in self._registry.connections() if each.home == shard.id]
            kept = [c for c in own if not c.retired_as and c.state != ConnectionState.CLOSING]
            for connection in kept[shard.max_size :]:
                connection.retire("yielded")

    def move(self, connection: Connection, target: Shard) -> None:
        """The caller sees to the sizes of both shards."""
        connection.move_to(target.id)
        if self._mobility.hooked and connection.form is Form.ATTACHED:
            connection.form = Form.MOVED

    def reserve_slot(self, shard: Shard, connection: Connection) -> bool:
        """Reserve a slot in the ring for a surplus connection, if there is one to be had."""
        if self._ring is not None and shard.idle_count >= self.kept:
            connection.slot = self._ring.reserve()
        return connection.slot is not None

    def cancel_slot(self, connection: Connection) -> None:
        if self._ring is not None and connection.slot is not None:
            self._ring.cancel(connection.slot)
            connection.slot = None

    def keep(self, shard: Shard, connection: Connection) -> None:
        """Put away a usable connection that nobody waits for."""
        ready = not self._mobility.hooked or connection.form is Form.DETACHED
        if ready and self.reserve_slot(shard, connection):
            self._park(connection)
            self._registry.shrink(shard)
        else:
            self.push(shard, connection)

    def push(self, shard: Shard, connection: Connection) -> None:
        """Put a connection on the idle stack. An ended shard keeps only what others can take."""
        if not shard.ended or self._mobility.portable(connection):
            shard.drain()
            shard.idle.append(connection)
            self.collect(shard)
        elif self._mobility.movable:
            self._registry.jobs.start_detach(shard, connection, None)
        else:
            connection.closed_as = "cannot_move"
            self.schedule_close(shard, connection)

    def schedule_close(
        self,
        shard: Shard | None,
        connection: Connection,
        transfer: Transfer | None = None,
        completion: Completion | None = None,
    ) -> None:
        """The one way to a close. Its place stays in use until that has finished."""
        self.cancel_slot(connection)
        if retirement := connection.retirement(self._flags):
            self._registry.counts[retirement] += 1
        reason = connection.closed_as or retirement or ("cannot_move" if transfer else "discarded")
        connection.closed_as, connection.state = reason, ConnectionState.CLOSING
        self._registry.closing += 1
        if shard is not None:
            self._registry.shrink(shard)
        if completion is not None:
            completion.pending += 1
        self._registry.jobs.start_close(shard, connection, transfer, completion)

    def close_all(self, own: Shard | None, prompt: Completion | None) -> None:
        """Retire all, and close the idle ones. `prompt` follows what needs no other loop."""
        self._flags.generation += 1
        for shard in self._registry.shards():
            for connection in self.pop_all(shard):
                at_hand = shard is own or self._mobility.portable(connection)
                self.schedule_close(shard, connection, None, prompt if at_hand else None)
        self.reap_ring(prompt)

    def reap(self, shard: Shard) -> None:
        """Close the shard's expired idle connections."""
        moment = now()
        for connection in self.pop_all(shard):
            if self._flags.usable(connection, moment):
                shard.idle.append(connection)
            else:
                self.schedule_close(shard, connection)
        self.collect(shard)

    def reap_all(self) -> None:
        """Close the expired idle connections of every shard, and of the ring."""
        for shard in list(self._registry.owners()):
            self.reap(shard)
        self.reap_ring()

    def reap_ring(self, completion: Completion | None = None) -> None:
        """Close expired parked connections, by sending the rest once round the ring."""
        moment, ring = now(), self._ring
        if ring is None or ring.count() <= sum(
            each.state == ConnectionState.PARKED and self._flags.usable(each, moment)
            for each in self._registry.connections()
        ):
            return
        for connection in list(iter(ring.pop, None)):
            if self._flags.usable(connection, moment):
                connection.slot = ring.reserve()  # fails only if newer returns have filled it
            if connection.slot is None:
                self.schedule_close(None, connection, None, completion)
            else:
                self._park(connection)

    def _park(self, connection: Connection) -> None:
        slot, connection.slot = connection.slot, None
        assert self._ring is not None
        assert slot is not None
        connection.park()
        self._ring.publish(slot, connection)

    def _unlist(self, shard: Shard) -> None:
        self._stocked.pop(shard.id, None)
        self.orphaned.pop(shard, None)
