"""Who is waiting, and for what."""

from itertools import count

from .._engine import now
from .line import Line, oldest
from .lock import Guard
from .records import PATIENCE, Entry, Errand, Outcome, Shard, Ticket
from .relay import Relay
from .stats import Ledger


class Waiters:
    """A waiter is *covered* while an errand is under way for it, and otherwise *queued*.

    Both take a connection that comes free; only a queued one needs a place. Guarded by the pool's
    lock.
    """

    def __init__(self, ledger: Ledger, guard: Guard) -> None:
        self.queued = Line()
        self.covered = Line()
        self.relay = Relay()
        self._ledger = ledger
        self._guard = guard
        self._early_turns = count(-(2**62))
        self._newly_queued: list[Ticket] = []  # in this transition

    @property
    def anyone_queued(self) -> bool:
        return bool(self.queued.count or self.relay.tickets)

    def first_in(self, shard: Shard) -> Ticket | None:
        return oldest(self.queued.first_in(shard), self.covered.first_in(shard))

    def first_with_room(self) -> Ticket | None:
        return oldest(self.queued.first_with_room(), self.covered.first_with_room())

    def reconsider(self, shard: Shard) -> None:
        """Note that `shard` has shrunk."""
        if shard.busy:
            self.queued.reconsider(shard)
            self.covered.reconsider(shard)

    def keep_turn(self, ticket: Ticket) -> None:
        """Note that `ticket` had a connection, and so came before all who could have had that."""
        ticket.turn = ticket.turn or next(self._early_turns)

    def enqueue(self, ticket: Ticket) -> None:
        ticket.turn = ticket.turn or next(self.relay.turns)
        ticket.shard.busy = True
        self.queued.add(ticket)
        self._newly_queued.append(ticket)

    def absorb(self) -> None:
        """Move the relay's tickets into the line proper."""
        relay = self.relay
        relay.handing = False
        try:
            while relay.tickets:
                ticket = relay.tickets.popleft()
                self._ledger.count_waiters("max_total", 1)
                if not ticket.abandoned:
                    ticket.relayed, ticket.waited, ticket.queued_at = False, True, ticket.joined_at
                    self.enqueue(ticket)
        except IndexError:
            pass  # a returner took the last one

    def tally(self) -> None:
        """Count the waits that began and ended in the relay."""
        waits = self.relay.waits
        self._ledger.count_waiters("max_total", total := len(waits))
        for _ in range(total):
            self._ledger.count_wait(waits.popleft())

    def start_clocks(self) -> None:
        """Count as waits those that this transition queued and could not provide for."""
        while self._newly_queued:
            ticket = self._newly_queued.pop()
            if ticket.line is self.queued and ticket.queued_at is None:
                ticket.queued_at = now()
                if not ticket.waited:
                    ticket.waited = True
                    self._ledger.count_waiters(limit := self._ledger.limit_for(ticket.shard), 1)
                    if limit != "max_total":  # at the cap, an idle connection would be stolen
                        self._ledger.count_skew(ticket.shard)

    def cover(self, ticket: Ticket, errand: Errand, *, caller: bool) -> None:
        """Have `ticket` rely on `errand`: for good if it is the ticket's own dial, else briefly."""
        self._step_out(ticket)
        self.covered.add(ticket)
        ticket.errand, errand.ticket, errand.caller = errand, ticket, caller
        if not caller:
            moment = now()
            ticket.patient_until = moment + min(PATIENCE, (ticket.deadline - moment) / 2)
            self._guard.later(ticket.bell.ring)  # so that it sets its alarm

    def uncover(self, ticket: Ticket) -> None:
        """Queue a covered ticket again, in its turn."""
        self._step_out(ticket)
        self.enqueue(ticket)

    def grant(self, ticket: Ticket, entry: Entry, donor: Shard, *, fresh: bool = False) -> None:
        """Answer `ticket` with a connection that `donor` held, already charged to its shard."""
        errand = ticket.errand
        if errand is not None and not errand.fetches and not errand.over:
            # The donor is now one short, and would dial again. Let it inherit this dial.
            errand.heir = donor
            donor.spare.append(errand)
        ticket.lease._entry = entry
        ticket.fresh = fresh
        self.answer(ticket, None)

    def answer(self, ticket: Ticket, error: BaseException | None) -> None:
        self.withdraw(ticket)
        ticket.error = error
        ticket.answered = True
        self._guard.later(ticket.bell.ring)

    def complete(self, outcome: Outcome, error: BaseException | None = None) -> None:
        """Tell a caller who waits for background work that a piece of it has ended."""
        outcome.error = error
        outcome.pending -= 1
        self._guard.later(outcome.bell.ring)

    def withdraw(self, ticket: Ticket) -> None:
        self._step_out(ticket)
        shard = ticket.shard
        shard.busy = shard.ended or shard in self.queued.by_shard or shard in self.covered.by_shard

    def _step_out(self, ticket: Ticket) -> None:
        if ticket.line is not None:
            ticket.line.remove(ticket)
        if ticket.queued_at is not None:
            self._ledger.count_wait(now() - ticket.queued_at)
            ticket.queued_at = None
        if (errand := ticket.errand) is not None:
            ticket.errand = errand.ticket = None
            ticket.patient_until = float("inf")
            if errand.fetches:  # the room was held for this ticket alone
                errand.shard.reserved -= 1
                errand.shard.shrink()
                self.reconsider(errand.shard)
