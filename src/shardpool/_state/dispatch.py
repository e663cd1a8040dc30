"""Matches waiters with connections and places.

After `run`, nobody waits while something that they could use is free. Every transition ends with
it, so whatever frees a place also wakes a waiter.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from .._engine import Gate, now
from .idle import Jobs, Mobility, Stock
from .line import oldest
from .lock import Guard
from .records import PATIENCE, Entry, Errand, Form, Shard, Ticket
from .stats import Ledger
from .waiters import Waiters


class Dispatcher:
    """Guarded by the pool's lock."""

    def __init__(
        self,
        *,
        mobility: Mobility,
        gate: Gate,
        ledger: Ledger,
        waiters: Waiters,
        stock: Stock,
        guard: Guard,
        jobs: Jobs,
        closed_error: Callable[[], Exception],
    ) -> None:
        self.closed_error = closed_error
        self.closed = False
        self._mobility = mobility
        self._gate = gate
        self._ledger = ledger
        self._waiters = waiters
        self._stock = stock
        self._guard = guard
        self._jobs = jobs
        self._swept = False  # every cache has been collected since the gate last became busy

    def run(self) -> None:
        """Provide for every waiter that can be provided for."""
        waiters, gate, relay = self._waiters, self._gate, self._waiters.relay
        while True:
            first = queued = waiters.queued.first_with_room()
            if waiters.covered.count:
                first = oldest(queued, waiters.covered.first_with_room())
            if first is not None and self._provide(first, queued):
                continue
            wanted = (first if self._mobility.movable else queued) is not None
            if wanted and not gate.busy:
                # We set the flag and then look again; a return publishes and then reads the flag.
                gate.busy = True
            elif queued is not None and not self._swept and self._may_steal():
                # From here on, every return comes to the line, so one sweep lasts.
                self._swept = True
                self._stock.sweep()
            elif self._swept and (wanted or relay.tickets) and self._saturated():
                relay.open, relay.handing = True, queued is None
                return
            else:
                # We clear the flag and then look; a newcomer joins and then reads the flag.
                relay.open = relay.handing = False
                if not relay.tickets:
                    break
                self.absorb()
        if gate.busy and not wanted and not self.closed:
            gate.busy = self._swept = False

    def absorb(self) -> None:
        """Take over the relay's waiters; and if the pool is closed, refuse them and all others."""
        self._waiters.absorb()
        if self.closed:
            for ticket in [*self._waiters.queued, *self._waiters.covered]:
                self._waiters.answer(ticket, self.closed_error())

    def place(self, shard: Shard, entry: Entry) -> None:
        """Deal with a connection in hand: close it, hand it to a waiter, or put it away."""
        relay, queued = self._waiters.relay, self._waiters.queued
        if relay.handing or (relay.tickets and relay.is_ahead_of(queued.first_with_room())):
            self.absorb()  # the next in line is in the relay
        if entry.slot is not None:
            self._stock.unseat(entry)
        moment = now()
        if entry.idle_since == inf:
            entry.idle_since = moment
        if not self._gate.usable(entry, moment):
            self._stock.doom(shard, entry)
        elif (ticket := self._taker(shard, entry, dialling=True)) is not None:
            self._give(ticket, shard, entry)
        else:
            self._stock.keep(shard, entry)

    def must_detach(self, shard: Shard, entry: Entry) -> bool:
        """Whether a return is about to leave its shard, and so needs the manager's `detach`."""
        mobility = self._mobility
        if entry.form is Form.DETACHED or not self._gate.usable(entry, now()):
            return False
        ticket = oldest(self._waiters.first_in(shard), self._waiters.first_with_room())
        if ticket is None:
            return self._stock.admit(shard, entry) or (mobility.on_loops and shard.ended)
        return mobility.on_loops and ticket.shard is not shard

    def serve(self, shard: Shard, *, dialling: bool) -> None:
        """Offer a shard's idle connections to waiters, others' `dialling` ones too if asked."""
        self._stock.collect(shard)
        while shard.idle and self._taker(shard, shard.idle[-1], dialling=dialling):
            if (entry := self._stock.pop(shard)) is None:
                break
            if (ticket := self._taker(shard, entry, dialling=dialling)) is None:
                self._stock.push(shard, entry)
                break
            self._give(ticket, shard, entry)

    def dial(self, shard: Shard) -> Errand:
        """Start a dial into room that `shard` has already grown by."""
        errand = Errand(shard, self._gate.generation)
        shard.reserved += 1
        self._ledger.connecting += 1
        self._stock.order(shard, partial(self._jobs.start_dial, errand))
        return errand

    def _saturated(self) -> bool:
        """Whether only a return or a transition can bring a waiter anything. Needs a sweep."""
        stock = self._stock
        at_hand = stock.stocked or stock.orphaned or stock.parked
        return self._ledger.full and not (at_hand or self._waiters.covered.count or self.closed)

    def _may_steal(self) -> bool:
        """An unmovable connection can only be closed for its place, which helps only at the cap."""
        return self._mobility.movable or (self._mobility.on_loops and self._ledger.full)

    def _provide(self, first: Ticket, ticket: Ticket | None) -> bool:
        """Take one step, if there is one, for the first waiter with room or the first queued."""
        waiters, stock = self._waiters, self._stock
        common = stock.ring is not None or stock.orphaned
        if common and (entry := stock.pop_common(first.shard)) is not None:
            first.shard.grow()
            waiters.grant(first, entry, first.shard)
            return True
        if ticket is None:
            return False
        shard = ticket.shard
        if shard.spare and not ticket.insists:
            errand = shard.spare.pop()
            errand.heir = None
            waiters.cover(ticket, errand, caller=False)
        elif self._ledger.may_dial:
            if not ticket.waited:
                self._ledger.count_skew(shard)
            shard.grow()
            waiters.cover(ticket, self.dial(shard), caller=True)
        elif stock.stocked and self._may_steal():
            victim = next(iter(stock.stocked))
            if (entry := stock.pop(victim, 0)) is not None:
                self._ledger.count("stolen", self._mobility.movable and victim is not shard)
                self._give(ticket, victim, entry)
        else:
            return False
        return True

    def _taker(self, shard: Shard, entry: Entry, *, dialling: bool) -> Ticket | None:
        """The waiter that a connection of `shard` should go to."""
        waiters = self._waiters
        own = waiters.first_in(shard) if shard.busy else None
        if self._mobility.portable(entry):
            line = waiters if dialling and waiters.covered.count else waiters.queued
            return line.first_with_room() if own is None else oldest(own, line.first_with_room())
        # Serving another loop may cost a close and a dial. So a connection stays with its own
        # loop's waiters while it is new, and after that the order of arrival decides.
        if self._may_steal() and (self._mobility.movable or now() - entry.born > PATIENCE):
            return oldest(own, waiters.queued.first_with_room())
        return own

    def _give(self, ticket: Ticket, shard: Shard, entry: Entry) -> None:
        """Get a connection of `shard`, or at least its place, to `ticket`."""
        if ticket.shard is shard or self._mobility.portable(entry):
            if ticket.shard is not shard:
                ticket.shard.grow()
                self._stock.move(entry, shard, ticket.shard)
            heir = ticket.shard if self._mobility.on_loops or shard.ended else shard
            return self._waiters.grant(ticket, entry, heir)
        errand = Errand(ticket.shard, self._gate.generation, fetches=True)
        ticket.shard.grow()
        ticket.shard.reserved += 1
        self._waiters.cover(ticket, errand, caller=False)
        if self._mobility.movable:
            self._stock.order(shard, partial(self._jobs.start_detach, shard, entry, errand))
        else:
            self._stock.doom(shard, entry, errand)
        return None
