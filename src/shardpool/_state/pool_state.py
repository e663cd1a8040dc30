"""A pool's state transitions. Each runs whole under the pool's lock, and does no I/O."""

from collections.abc import Callable
from functools import wraps
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._config import Config
from .._engine import Gate, LeaseBase, Ring, now
from .._metrics import Metrics
from .dialer import Supply
from .dispatch import Dispatcher
from .idle import Jobs, Mobility, Stock
from .lock import Guard
from .records import CLOSING, Entry, Errand, Loan, Outcome, Shard, Ticket
from .refusals import Refusals
from .stats import Ledger
from .waiters import Waiters

P = ParamSpec("P")
R = TypeVar("R")


def transition(
    method: Callable[Concatenate["Core", P], R],
) -> Callable[Concatenate["Core", P], R | None]:
    """Make a method run under the guard, which gives None if it puts it off or skips it."""

    @wraps(method)
    def guarded(*args: Any) -> Any:
        return args[0].guard.run(method, args)

    return cast("Callable[Concatenate[Core, P], R | None]", guarded)


def _empty(lease: LeaseBase[Any]) -> Entry | None:
    """Take a lease's connection in hand. Only the first of several attempts gets it."""
    entry: Entry | None = lease._entry
    lease._entry = None
    return entry


class Core:
    def __init__(
        self,
        config: Config,
        mobility: Mobility,
        ring: Ring | None,
        jobs: Jobs,
        shield: Callable[..., Any] | None,
    ) -> None:
        self.config = config
        self.guard = Guard(self._finish, shield)
        self.gate = Gate()
        self.gate.idle_timeout = config.idle_timeout or inf
        self.gate.max_uses = min(config.max_uses or inf, 2**63)
        self._mobility = mobility
        self._ledger = Ledger(config)
        self._waiters = Waiters(self._ledger, self.guard)
        self._refusals = Refusals(config, self._ledger)
        self.closed_error = self._refusals.closed
        shared: dict[str, Any] = {
            "mobility": mobility,
            "gate": self.gate,
            "ledger": self._ledger,
            "waiters": self._waiters,
            "guard": self.guard,
            "jobs": jobs,
        }
        self._stock = Stock(min_idle=config.min_idle, ring=ring, **shared)
        self._dispatcher = Dispatcher(stock=self._stock, closed_error=self.closed_error, **shared)
        self._supply = Supply(
            config=config,
            gate=self.gate,
            ledger=self._ledger,
            waiters=self._waiters,
            stock=self._stock,
            dispatcher=self._dispatcher,
        )
        self.relay = self._waiters.relay
        self._draining: list[Outcome] = []  # callers of `close(wait=...)`
        self._size_noted = config.max_total is not None or config.max_size is None

    @property
    def closed(self) -> bool:
        return self._dispatcher.closed

    def _finish(self) -> None:
        self._dispatcher.run()
        self._waiters.start_clocks()
        if self._draining:
            self._report_drained()

    def _report_drained(self) -> None:
        while self._draining and not self._ledger.total:
            self._waiters.complete(self._draining.pop())

    # Acquiring

    @transition
    def request(self, ticket: Ticket) -> None:
        """Join the line. A connection in the ticket's lease was rejected, or has expired."""
        shard, waiters = ticket.shard, self._waiters
        ticket.relayed = False
        if self.relay.tickets:
            self._dispatcher.absorb()
        if ticket.lease._entry is not None:
            waiters.keep_turn(ticket)
            self._drop_grant(ticket)
        newcomer = not ticket.turn
        ticket.answered = False
        if self._dispatcher.closed:
            return waiters.answer(ticket, self.closed_error())
        self._ledger.shards[shard.id] = shard
        waiters.enqueue(ticket)
        if shard.idle_count:  # read after `enqueue` has flagged the shard
            newcomer = False  # at worst it waits for its own expired connections to close
            self._dispatcher.serve(shard, dialling=False)
        most, late = self.config.max_waiters, ticket.deadline <= now()
        if most is None and not late and ticket.queues:
            return None
        self._dispatcher.run()
        if ticket.line is not waiters.queued:
            return None
        if late or (newcomer and not ticket.queues and waiters.queued.count > self._closing()):
            self._time_out(ticket)
        elif newcomer and most is not None and waiters.queued.count > most:
            waiters.answer(ticket, self._refusals.too_many(ticket))
        return None

    @transition
    def insist(self, ticket: Ticket) -> None:
        """Stop relying on an errand that is taking too long."""
        if ticket.patient_until <= now():
            ticket.insists = True
            self._waiters.uncover(ticket)

    @transition
    def time_out(self, ticket: Ticket) -> None:
        """Answer with `PoolTimeout`, unless a grant has come first, or is on its way."""
        self._dispatcher.absorb()
        if ticket.checking or not (ticket.relayed or ticket.answered):
            self._time_out(ticket)

    @transition
    def give_up(self, ticket: Ticket) -> None:
        """Leave, passing on any grant that no hook has touched."""
        self._dispatcher.absorb()
        # We set this and then read `answered`; a returner who has the ticket does the reverse.
        ticket.abandoned = True
        if ticket.relayed and not ticket.answered:
            return
        self._waiters.withdraw(ticket)
        ticket.lease._claim()
        if ticket.checking:
            self._drop_grant(ticket)
        elif (entry := _empty(ticket.lease)) is not None:
            self._dispatcher.place(ticket.shard, entry)

    @transition
    def check_relay(self) -> None:
        """Count the relay's waits. Like any transition, it finds a ticket stranded there."""
        self._waiters.tally()

    @transition
    def count(self, counter: str) -> None:
        self._ledger.count(counter)

    def _closing(self) -> int:
        return sum(entry.home == CLOSING for entry in self._ledger.entries)

    def _drop_grant(self, ticket: Ticket) -> None:
        ticket.checking = False
        if (entry := _empty(ticket.lease)) is not None:
            self._stock.doom(ticket.shard, entry)

    def _time_out(self, ticket: Ticket) -> None:
        waiters, phase = self._waiters, self._refusals.phase(ticket)
        self._ledger.count("timeouts")
        self._ledger.count("timeouts_at_limit", not ticket.checking and ticket.errand is None)
        self._drop_grant(ticket)
        waiters.withdraw(ticket)
        parked, waiting = self._stock.parked, waiters.queued.count
        waiters.answer(ticket, self._refusals.timeout(phase, parked=parked, waiting=waiting))

    # Returning

    @transition
    def put_back(self, lease: LeaseBase[Any]) -> bool:
        """Take back a clean connection; or say True, if it must be detached and offered again."""
        shard, entry = lease._shard, lease._entry
        if entry is None:
            return False
        if self._mobility.hooked and self._dispatcher.must_detach(shard, entry):
            return True
        lease._entry = None
        self._dispatcher.place(shard, entry)
        return False

    @transition
    def settle(self, shard: Shard) -> None:
        """Follow up a lock-free return that raced with a waiter or a close."""
        self._waiters.reconsider(shard)
        if self.closed:
            self._stock.reap(shard)
            self._stock.reap_ring()
        self._dispatcher.serve(shard, dialling=True)

    @transition
    def discard(self, lease: LeaseBase[Any], poisoned: bool, outcome: Outcome | None) -> None:
        if (entry := _empty(lease)) is not None:
            self._ledger.count("poisoned", poisoned)
            self._stock.doom(lease._shard, entry, None, outcome)

    @transition
    def forget(self, lease: LeaseBase[Any], leaked: bool) -> bool:
        """Stop answering for a connection, without closing it."""
        if (entry := _empty(lease)) is None:
            return False
        self._ledger.count("leaked", leaked)
        self._ledger.strike(entry, "taken")
        self._stock.shrink(lease._shard)
        return True

    # The ends of background jobs

    @transition
    def dialled(self, errand: Errand, conn: object) -> bool:
        """Admit a new connection. Says True, once, if the pool has outgrown `max_size`."""
        self._supply.admit(errand, conn)
        return self._outgrew_max_size()

    @transition
    def dial_failed(self, errand: Errand, error: BaseException, counts: bool) -> bool:
        """Refund a dial. Says whether some caller will see the error."""
        if errand.over:
            return False
        if counts:
            self._ledger.count("connect_failures")
            self._ledger.dial_error = error
        return self._supply.refund(errand, error)

    @transition
    def detached(self, shard: Shard, entry: Entry, errand: Errand | None, intact: bool) -> None:
        if not intact:
            return self._stock.doom(shard, entry, errand)
        self._end_fetch(errand)
        return self._dispatcher.place(shard, entry)

    @transition
    def disconnected(self, entry: Entry, errand: Errand | None, outcome: Outcome | None) -> None:
        if entry not in self._ledger.entries:
            return
        self._ledger.strike(entry, "closed")
        self._end_fetch(errand)
        self._report_drained()  # first, as a `close()` that sees `outcome` done asks at once
        if outcome is not None:
            self._waiters.complete(outcome)

    def _end_fetch(self, errand: Errand | None) -> None:
        if errand is not None and errand.ticket is not None:
            self._waiters.uncover(errand.ticket)

    def _outgrew_max_size(self) -> bool:
        most, entries = self.config.max_size, self._ledger.entries
        if self._size_noted or most is None or len(entries) <= most:
            return False
        self._size_noted = sum(entry.home > 0 for entry in entries) > most
        return self._size_noted

    # Upkeep

    @transition
    def warm(self, shard: Shard, outcome: Outcome) -> bool:
        """Take one step towards `min_idle`, and say whether there was one to take."""
        self._ledger.shards[shard.id] = shard
        self._stock.reap(shard)
        return self._supply.warm(shard, outcome)

    @transition
    def warm_timed_out(self, ticket: Ticket) -> None:
        """Answer `ticket`, which stands in for a `warm` whose dial is overdue."""
        ticket.shard.top_up = None  # the next call dials afresh
        ticket.errand = Errand(ticket.shard, 0)
        self._time_out(ticket)

    @transition
    def reap(self, shard: Shard) -> None:
        """Close what has expired in a shard, and refill it."""
        self._stock.reap(shard)
        self._dispatcher.serve(shard, dialling=False)
        if now() >= shard.refill_after:
            self._supply.refill(shard)

    @transition
    def reap_common(self) -> None:
        """Close what has expired among the connections that no running shard owns."""
        for shard in list(self._stock.orphaned):
            self._stock.reap(shard)
        self._stock.reap_ring()

    @transition
    def overdue_loans(self, longer_than: float) -> list[Loan]:
        """The leases held for too long, each reported once."""
        overdue, cutoff = [], now() - longer_than
        for entry in self._ledger.entries:
            loan = entry.loan
            held = entry.leased and entry.home != CLOSING
            if held and loan is not None and loan.uses == entry.uses and loan.since <= cutoff:
                entry.loan = None
                overdue.append(loan)
        return overdue

    # Lifecycle

    @transition
    def enrol(self, shard: Shard) -> None:
        self._ledger.shards[shard.id] = shard

    @transition
    def end(self, shard: Shard, dead: bool) -> bool:
        """Retire a shard; `dead` if its waiters can never wake. Says if it still owns anything."""
        entries = self._stock.pop_all(shard)
        shard.ended = shard.busy = True
        while dead and (ticket := self._waiters.first_in(shard)) is not None:
            self._waiters.answer(ticket, self.closed_error())
        for entry in entries:
            self._stock.push(shard, entry)
        self._dispatcher.serve(shard, dialling=True)
        if not shard.size:
            self._ledger.drop_shard(shard)
        return bool(shard.size)

    @transition
    def invalidate(self) -> None:
        self.gate.generation += 1

    @transition
    def close(
        self, own: Shard | None, prompt: Outcome | None, whole: Outcome | None
    ) -> list[Shard]:
        """Close the pool, and give its shards.

        `prompt` follows the closes that depend on no other thread or loop, and `whole` follows all.
        """
        self._dispatcher.closed = self.gate.busy = True
        self.gate.generation += 1
        self._dispatcher.absorb()
        self._supply.refuse_warmers()
        self._close_idle(own, prompt)
        if whole is not None:
            whole.pending += 1
            self._draining.append(whole)
        return list(self._ledger.shards.values())

    @transition
    def drain(self, own: Shard | None, prompt: Outcome) -> None:
        self.gate.generation += 1
        self._close_idle(own, prompt)

    def _close_idle(self, own: Shard | None, prompt: Outcome | None) -> None:
        for shard in list(self._ledger.shards.values()):
            for entry in self._stock.pop_all(shard):
                at_hand = shard is own or self._mobility.portable(entry)
                self._stock.doom(shard, entry, None, prompt if at_hand else None)
        self._stock.reap_ring(prompt)

    def start_closed(self) -> None:
        """Close a core that no other thread has seen yet."""
        self._dispatcher.closed = self.gate.busy = True

    @transition
    def metrics(self) -> Metrics:
        self._dispatcher.absorb()
        self._waiters.tally()
        return self.read_metrics()

    def read_metrics(self) -> Metrics:
        """The figures, for a caller who cannot or need not take the lock."""
        waiting = self._waiters.queued.count
        pending = waiting + self._waiters.covered.count
        return self._ledger.metrics(parked=self._stock.parked, waiting=waiting, pending=pending)
