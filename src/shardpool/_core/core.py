"""A pool's state transitions. Each runs whole under the pool's lock, and does no I/O."""

import random
from collections.abc import Callable
from functools import wraps
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._config import Config
from .._engine import Gate, LeaseBase, Ring, now
from .._errors import PoolClosed, PoolTimeout, TooManyWaiters
from .._metrics import Metrics
from .dispatch import Dispatcher
from .guard import Guard
from .ledger import Ledger
from .records import CLOSING, Entry, Errand, Loan, Outcome, Shard, Ticket
from .stock import Jobs, Mobility, Stock
from .waiters import Waiters

P = ParamSpec("P")
R = TypeVar("R")

LIFETIME_JITTER = 0.05
MAX_BACKOFF = 60.0

_random = random.SystemRandom()  # unaffected by the program's seeds, and by forks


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
        self.relay = self._waiters.relay
        self._draining: list[Outcome] = []  # callers of `close(wait=...)`
        self._warming: set[Errand] = set()  # dials that callers of `warm` wait for
        self._size_noted = config.max_total is not None or config.max_size is None

    @property
    def closed(self) -> bool:
        return self._dispatcher.closed

    def closed_error(self) -> PoolClosed:
        return PoolClosed(f"pool {self.config.name!r} is closed")

    def _finish(self) -> None:
        self._dispatcher.run()
        self._waiters.start_clocks()
        if self._draining:
            self._report_drained()

    def _report_drained(self) -> None:
        while self._draining and not self._ledger.total:
            self._complete(self._draining.pop())

    def _complete(self, outcome: Outcome | None, error: BaseException | None = None) -> None:
        if outcome is not None:
            outcome.error = error
            outcome.pending -= 1
            self.guard.later(outcome.bell.ring)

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
        if most is None and not late:
            return None
        self._dispatcher.run()
        if ticket.line is not waiters.queued:
            return None
        if late:
            self._time_out(ticket)
        elif newcomer and most is not None and waiters.queued.count > most:
            message = f"pool {self.config.name!r} already has max_waiters={most} callers waiting"
            waiters.answer(ticket, TooManyWaiters(f"{message} ({self._limit(ticket)})"))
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

    def _drop_grant(self, ticket: Ticket) -> None:
        ticket.checking = False
        if (entry := _empty(ticket.lease)) is not None:
            self._stock.doom(ticket.shard, entry)

    def _time_out(self, ticket: Ticket) -> None:
        ledger, ring = self._ledger, self._stock.ring
        if ticket.checking:
            phase = "checking a connection"
        elif ticket.errand is None:
            phase = f"waiting for a connection: {self._limit(ticket)}"
            ledger.count("timeouts_at_limit")
        else:
            phase = "waiting for another loop" if ticket.errand.fetches else "dialling"
        self._drop_grant(ticket)
        self._waiters.withdraw(ticket)
        counts = (
            f"{len(ledger.entries)} open, {ring.count() if ring else 0} parked, "
            f"{ledger.connecting} dialling, {self._waiters.queued.count} more waiting"
        )
        cause = ledger.dial_error
        hint = f"; the last dial raised {type(cause).__name__}" if cause is not None else ""
        error = PoolTimeout(f"pool {self.config.name!r} timed out {phase} ({counts}){hint}")
        error.__cause__ = cause
        ledger.count("timeouts")
        self._waiters.answer(ticket, error)

    def _limit(self, ticket: Ticket) -> str:
        """Which limit keeps a queued ticket waiting."""
        shard = ticket.shard
        option = self._ledger.limit_for(shard)
        reached = f"{option}={getattr(self.config, option)} reached"
        held = shard.size - shard.reserved - shard.idle_count
        if held and option != "max_connecting":
            return f"{reached}, and this thread holds {held} of them"
        return reached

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
        shard, ticket, heir, ledger = errand.shard, errand.ticket, errand.heir, self._ledger
        lifetime = (self.config.max_lifetime or inf) * (1 - LIFETIME_JITTER * _random.random())
        entry = Entry(conn, shard.id, errand.generation, now(), lifetime)
        ledger.admit(entry)
        ledger.dial_error = None
        self._end_dial(errand, None)
        shard.refill_failures = 0
        usable = self.gate.usable(entry, now())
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
            self._refill(errand.shard)
        return self._outgrew_max_size()

    @transition
    def dial_failed(self, errand: Errand, error: BaseException, counts: bool) -> bool:
        """Refund a dial. Says whether some caller will see the error."""
        if errand.over:
            return False
        shard, ticket, warming = errand.shard, errand.ticket, bool(errand.warmers)
        self._end_dial(errand, error)
        self._stock.shrink(shard)
        if counts:
            self._ledger.count("connect_failures")
            self._ledger.dial_error = error
        if errand.refills:
            shard.refill_failures = min(shard.refill_failures + 1, 30)
            pause = min(self.config.reap_interval * 2**shard.refill_failures, MAX_BACKOFF)
            shard.refill_after = now() + pause * _random.uniform(0.5, 1)
        if ticket is not None and errand.caller:
            self._waiters.answer(ticket, error)
            return True
        if ticket is not None:
            self._waiters.uncover(ticket)
        return warming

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
        self._complete(outcome)

    def _end_dial(self, errand: Errand, error: BaseException | None) -> None:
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
            self._complete(errand.warmers.pop(), error)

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
        if shard.idle_count >= self.config.min_idle or self.closed:
            return False
        step = shard.top_up or self._top_up(shard)
        if isinstance(step, Errand):
            self._warming.add(step)
            step.warmers.append(outcome)
            outcome.pending += 1
        return step is not None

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
            self._refill(shard)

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

    def _refill(self, shard: Shard) -> None:
        # A dial in flight for any purpose may yet end up idle, so it counts.
        while shard.idle_count + shard.reserved < self.config.min_idle:
            if (step := self._top_up(shard)) is None:
                return
            if isinstance(step, Errand):
                step.refills = True  # its end takes the next step; or, if it hangs, the next tick
                return

    def _top_up(self, shard: Shard) -> Entry | Errand | None:
        """Find one more idle connection for a shard that lacks some, if nobody else needs it."""
        if shard.ended or self.closed or self._waiters.anyone_queued or not shard.try_grow():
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
        for errand in list(self._warming):
            self._tell_warmers(errand, self.closed_error())
        shards = list(self._ledger.shards.values())
        for shard in shards:
            for entry in self._stock.pop_all(shard):
                at_hand = shard is own or self._mobility.portable(entry)
                self._stock.doom(shard, entry, None, prompt if at_hand else None)
        self._stock.reap_ring(prompt)
        if whole is not None:
            whole.pending += 1
            self._draining.append(whole)
        return shards

    def start_closed(self) -> None:
        """Close a core that no other thread has seen yet."""
        self._dispatcher.closed = self.gate.busy = True

    def inherited_shards(self) -> list[Shard]:
        """The shards, for a forked child, where the lock may be held for good."""
        return list(self._ledger.shards.values())

    @transition
    def metrics(self) -> Metrics:
        self._dispatcher.absorb()
        self._waiters.tally()
        return self.read_metrics()

    def read_metrics(self) -> Metrics:
        """The figures, for a caller who cannot or need not take the lock."""
        ring = self._stock.ring
        parked = ring.count() if ring else 0
        return self._ledger.metrics(parked=parked, waiting=self._waiters.queued.count)
