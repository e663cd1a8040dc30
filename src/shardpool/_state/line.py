"""Waiters in order of arrival, where one whose shard is full holds up nobody else."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from .records import Shard, Ticket

_turn = attrgetter("turn")


def oldest(first: Ticket | None, second: Ticket | None) -> Ticket | None:
    if first is None or (second is not None and second.turn < first.turn):
        return second
    return first


class Line:
    """No operation scans the waiters. Guarded by the pool's lock."""

    __slots__ = ("count", "by_shard", "_heads")

    def __init__(self) -> None:
        self.count = 0
        self.by_shard: dict[Shard, list[Ticket]] = {}  # each sorted, and never empty
        # Each shard's first, sorted. One found to have no room is left out until `reconsider`.
        self._heads: list[Ticket] = []

    def __iter__(self) -> Iterator[Ticket]:
        return iter([ticket for tickets in self.by_shard.values() for ticket in tickets])

    def add(self, ticket: Ticket) -> None:
        ticket.line = self
        self.count += 1
        heads, tickets = self._heads, self.by_shard.get(ticket.shard)
        if tickets is None:
            self.by_shard[ticket.shard] = [ticket]
        else:
            insort(tickets, ticket, key=_turn)
            if tickets[0] is not ticket:
                return
            self._unlist(tickets[1])
        if heads and heads[-1].turn > ticket.turn:
            insort(heads, ticket, key=_turn)
        else:
            heads.append(ticket)

    def remove(self, ticket: Ticket) -> None:
        ticket.line = None
        self.count -= 1
        tickets = self.by_shard[ticket.shard]
        if tickets[0] is not ticket:
            del tickets[bisect_left(tickets, ticket.turn, key=_turn)]
            return
        self._unlist(tickets.pop(0))
        if tickets:
            insort(self._heads, tickets[0], key=_turn)
        else:
            del self.by_shard[ticket.shard]

    def first_in(self, shard: Shard) -> Ticket | None:
        tickets = self.by_shard.get(shard)
        return tickets[0] if tickets else None

    def first_with_room(self) -> Ticket | None:
        heads = self._heads
        while heads:
            shard = heads[0].shard
            if shard.size < shard.max_size:
                return heads[0]
            del heads[0]
        return None

    def reconsider(self, shard: Shard) -> None:
        """Note that `shard` may have room again."""
        if tickets := self.by_shard.get(shard):
            self._unlist(tickets[0])
            insort(self._heads, tickets[0], key=_turn)

    def _unlist(self, ticket: Ticket) -> None:
        heads = self._heads
        index = 0 if heads and heads[0] is ticket else bisect_left(heads, ticket.turn, key=_turn)
        if index < len(heads) and heads[index] is ticket:
            del heads[index]
