"""The back of a saturated `Pool`'s line, which threads join and serve without the lock.

While every connection is leased and the cap is reached, there is nothing to decide: each return
goes to the oldest waiter. Whatever else happens, a transition first moves these tickets into the
line proper, whose waiters are all older.
"""

from collections import deque
from itertools import count
from typing import Any

from .._engine import LeaseBase, now
from .records import Ticket


class Relay:
    __slots__ = ("open", "handing", "tickets", "turns", "waits")

    def __init__(self) -> None:
        # Both are written under the pool's lock, and cleared before it looks at `tickets`.
        self.open = False  # the pool is saturated, so a newcomer can only wait
        self.handing = False  # and the line proper has nobody who could use a return
        self.tickets: deque[Ticket] = deque()  # anyone appends; whoever pops one must answer for it
        self.turns = count(1)  # the order of arrival, for the whole line; `next` is atomic
        self.waits: deque[float] = deque()  # that ended here; anyone appends, the lock pops

    def join(self, ticket: Ticket) -> bool:
        """Stand in line. False means that the relay has just closed, and the core must look."""
        ticket.turn = next(self.turns)
        ticket.relayed = True
        ticket.joined_at = now()
        self.tickets.append(ticket)
        return self.open

    def is_ahead_of(self, ticket: Ticket | None) -> bool:
        """Whether a ticket here is older than `ticket`, as one that `hand` put back may be."""
        try:
            return ticket is None or self.tickets[0].turn < ticket.turn
        except IndexError:
            return False

    def hand(self, lease: LeaseBase[Any]) -> Ticket | None:
        """As its shard's owner, give a clean connection to the oldest waiter.

        Gives that waiter's ticket, which the caller must `give_up` again if it is `abandoned`.
        After None the caller must return it by a transition, which finds any ticket put back here.
        """
        try:
            ticket = self.tickets.popleft()
        except IndexError:
            return None
        shard = ticket.shard
        if not (self.handing and shard.try_grow()):
            self.tickets.appendleft(ticket)
            return None
        entry = ticket.lease._entry = lease._entry
        lease._entry = None
        lease._shard.shrink()
        entry.home = shard.id
        entry.idle_since = moment = now()
        self.waits.append(moment - ticket.joined_at)
        ticket.waited = True
        ticket.answered = True
        ticket.bell.ring()
        return ticket
