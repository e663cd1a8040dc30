"""New connections: what becomes of a dial's result, and the dials that keep up `min_idle`."""

import random
from math import inf

from .._config import Config
from .._engine import Gate, now
from .dispatch import Dispatcher
from .idle import Stock
from .records import Entry, Errand, Outcome, Shard
from .stats import Ledger
from .waiters import Waiters

LIFETIME_JITTER = 0.05
MAX_BACKOFF = 60.0

_random = random.SystemRandom()  # unaffected by the program's seeds, and by forks


class Supply:
    """Guarded by the pool's lock."""

    def __init__(
        self,
        *,
        config: Config,
        gate: Gate,
        ledger: Ledger,
        waiters: Waiters,
        stock: Stock,
        dispatcher: Dispatcher,
    ) -> None:
        self._config = config
        self._gate = gate
        self._ledger = ledger
        self._waiters = waiters
        self._stock = stock
        self._dispatcher = dispatcher
        self._warming: set[Errand] = set()  # dials that callers of `warm` wait for

    def admit(self, errand: Errand, conn: object) -> None:
        """Give a dial's connection to the waiter that it covers, or else to the pool."""
        shard, ticket, heir = errand.shard, errand.ticket, errand.heir
        lifetime = (self._config.max_lifetime or inf) * (1 - LIFETIME_JITTER * _random.random())
        entry = Entry(conn, shard.id, errand.generation, now(), lifetime)
        self._ledger.admit(entry)
        self._ledger.dial_error = None
        self._end(errand, None)
        shard.refill_failures = 0
        usable = self._gate.usable(entry, now())
        target = ticket.shard if ticket else heir
        if usable and target and target is not shard and not target.ended and target.try_grow():
            # An heir is not waiting, so it may be unparking into its last room without the lock.
            self._stock.move(entry, shard, target)
            shard = target
        if usable and ticket is not None and ticket.shard is shard:
            # A dial that began before this caller came may predate a restart, so it is checked.
            self._waiters.grant(ticket, entry, shard, fresh=errand.caller)
        else:
            if ticket is not None:
                self._waiters.uncover(ticket)
            self._dispatcher.place(shard, entry)
        if errand.refills and usable:
            self.refill(errand.shard)

    def refund(self, errand: Errand, error: BaseException) -> bool:
        """Free the place of a dial that failed. Says whether some caller will see the error."""
        shard, ticket, warming = errand.shard, errand.ticket, bool(errand.warmers)
        self._end(errand, error)
        self._stock.shrink(shard)
        if errand.refills:
            shard.refill_failures = min(shard.refill_failures + 1, 30)
            pause = min(self._config.reap_interval * 2**shard.refill_failures, MAX_BACKOFF)
            shard.refill_after = now() + pause * _random.uniform(0.5, 1)
        if ticket is not None and errand.caller:
            self._waiters.answer(ticket, error)
            return True
        if ticket is not None:
            self._waiters.uncover(ticket)
        return warming

    def warm(self, shard: Shard, outcome: Outcome) -> bool:
        """Take one step towards `min_idle`, and say whether there was one to take."""
        if shard.idle_count >= self._config.min_idle or self._dispatcher.closed:
            return False
        step = shard.top_up or self._top_up(shard)
        if isinstance(step, Errand):
            self._warming.add(step)
            step.warmers.append(outcome)
            outcome.pending += 1
        return step is not None

    def refuse_warmers(self) -> None:
        """Tell the callers of `warm` that the pool has closed."""
        for errand in list(self._warming):
            self._tell_warmers(errand, self._dispatcher.closed_error())

    def refill(self, shard: Shard) -> None:
        # A dial in flight for any purpose may yet end up idle, so it counts.
        while shard.idle_count + shard.reserved < self._config.min_idle:
            if (step := self._top_up(shard)) is None:
                return
            if isinstance(step, Errand):
                step.refills = True  # its end takes the next step; or, if it hangs, the next tick
                return

    def _top_up(self, shard: Shard) -> Entry | Errand | None:
        """Find one more idle connection for a shard that lacks some, if nobody else needs it."""
        unwanted = shard.ended or self._dispatcher.closed
        if unwanted or self._waiters.anyone_queued or not shard.try_grow():
            return None
        self._ledger.shards[shard.id] = shard
        # The room is claimed first, because the owner may be unparking into it without the lock.
        if (entry := self._stock.pop_common(shard)) is not None:
            self._stock.push(shard, entry)
            return entry
        if self._ledger.may_dial:
            shard.top_up = self._dispatcher.dial(shard)
            return shard.top_up
        shard.shrink()
        return None

    def _end(self, errand: Errand, error: BaseException | None) -> None:
        errand.over = True
        self._ledger.connecting -= 1
        errand.shard.reserved -= 1
        if errand.heir is not None:
            errand.heir.spare.remove(errand)
        if errand.shard.top_up is errand:
            errand.shard.top_up = None
        self._tell_warmers(errand, error)

    def _tell_warmers(self, errand: Errand, error: BaseException | None) -> None:
        self._warming.discard(errand)
        while errand.warmers:
            self._waiters.complete(errand.warmers.pop(), error)
