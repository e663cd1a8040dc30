"""This process among those that share a budget's file. Used on the budget's thread alone."""

import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import chain
from time import monotonic

from .._core.backend import entropy
from .._core.share import Demand
from .._errors import PoolError
from .._runtime import addresses
from .._runtime.peers import Listener, Reply
from .allocation import SHORTEST_TURN
from .file import (
    FIRST_PLACE,
    MOST_PROCESSES,
    SILENT_AFTER,
    BudgetFile,
    Header,
    Order,
    Plan,
    Record,
    identity,
)
from .joining import listen, listeners
from .ledger import Totals
from .location import Location, wake_key, wake_name, wake_names
from .planner import Planner, is_alive

PERIOD = 0.05
"""Seconds between looks while anyone waits, if few do."""

LONGEST_HOLDING, LONGEST_WAITING = 0.15, 4.0
"""The same if many do: for a process that has places, and for one that will be woken for some."""

REPLACED = "{!r} was replaced, and a process still uses the old one"

Answer = Callable[[bytes], Awaitable[Reply]]


class Member:
    """Joining takes a slot: a lock that shows it is alive, a record, and an address to wake it.

    It takes over the file and the listener, even if it raises.
    """

    socket: socket.socket

    def __init__(
        self, location: Location, file: BudgetFile, listener: Listener, answer: Answer, limit: int
    ) -> None:
        self.file, self.listener, self._answer = file, listener, answer
        self.trouble: str | None = None  # what is wrong with the file, while something is
        self.floors_fit = True  # this and the next are of all processes, as last seen
        self.others_dials = 0
        self.pause = PERIOD  # until the next look, while it watches
        self.plans = False  # for all
        self._location, self._planner = location, Planner()
        self._places: set[int] = set()
        self._unlocked = 0  # places in use whose locks were lost, and are yet to be replaced
        self._agreed = limit  # the lowest
        self._grew_at = self._relocked_at = monotonic()
        self._record = Record(os.getpid(), limit, 0, 0, 0, 0, False, False, monotonic(), 0.0)
        self._told: object = None  # what the planner was last woken for
        with ExitStack() as undo:
            undo.callback(file.close)
            undo.callback(listener.close)
            self._home = os.readlink(f"/proc/self/fd/{file.descriptor}").removesuffix(" (deleted)")
            self._key = header.key if (header := file.header()) else wake_key(file.user, self._home)
            self.users = location.users() | {file.user}
            self._take_slot()
            # Until it had an address, the others could move to a new file without waiting for it.
            self._may_be_left_behind = file.is_deleted() and len(listeners(file=file)) < 2
            undo.pop_all()
        listener.serve(self.users, answer)
        self._publish()

    @property
    def held(self) -> int:
        return len(self._places) + self._unlocked

    def leave(self) -> None:
        with suppress(OSError):
            self.file.write_record(self._slot, None)
        self._let_go(self.file)
        self._wake(self._planner.stop()[-2:])  # one of them takes over
        self.listener.close()
        addresses.unbind(self.socket)

    def hold(self, totals: Totals) -> None:
        """Come as near to the places that the ledger has charged as is fair."""
        count, floor, before = totals.charged, totals.floor, self.held
        self._record = self._record._replace(limit=totals.limit, floor=floor)
        if count > before:
            try:
                ceiling = min(count, self._ceiling())
                while self.held < ceiling and self._lock_a_place(self._agreed):
                    self._grew_at = monotonic()
                if self.held < ceiling:  # the records have missed someone
                    for number in self._numbers():
                        addresses.wake(wake_name(self._key, number))
            except OSError as error:
                self.trouble = str(self._location.refusal(error))
        self._unlocked -= min(self._unlocked, max(self.held - count, 0))
        # The highest go, in case the limit has been lowered.
        surplus = sorted(self._places)[count - self.held :] if count < self.held else []
        self._places.difference_update(surplus)
        record = self._record._replace(held=self.held, dials=min(totals.dials, self.held))
        if self.held != before:
            kept = min(record.kept + max(self.held - before, 0), self.held)
            record = record._replace(kept=kept, stuck=False, resting=False)
            if (before > (floor := floor * self.floors_fit)) != (self.held > floor):
                record = record._replace(since=monotonic())  # its turn begins or ends
        self._record = record
        self._publish()  # first, or a process stopped here would seem to have them still
        for place in surplus:
            self.file.unlock(FIRST_PLACE + place, self)

    def negotiate(self, demand: Demand, closing: int, *, woken: bool) -> Order | None:
        """Publish what this process needs, and get its order. None while there is plenty."""
        old, kept = self._record, max(self.held - closing, 0)
        began_to_starve = demand._replace(kept=kept).starves and old.need <= old.kept
        self._record = old._replace(
            kept=kept,
            need=demand.need,
            waiting=demand.waiting,
            stuck=demand.stuck or 0 < kept <= demand.floor,
            resting=demand.resting,
            since=monotonic() if began_to_starve else old.since,
            heartbeat=monotonic(),
        )
        try:
            self._mend(relock=woken)
            plan, order = self._plan()
            if plan is None or plan.slot == self._slot:
                return self._make_plan()
            if plan.watchers:
                return self._follow(plan, order)
            return self._make_plan() if demand.need > kept else None
        except OSError as error:
            self.trouble = str(self._location.refusal(error))
            return Order(kept, self.held)

    def rest(self) -> None:
        """Stop watching. From now on, whoever wants something must wake this process."""
        self._record = self._record._replace(need=0, waiting=0, heartbeat=0.0, pause=0.0)
        self._publish()

    # The others

    def _plan(self) -> tuple[Plan | None, Order | None]:
        """The plan in force. Its order is left out if this process has taken places since."""
        plan, order = (None, None) if self._may_be_left_behind else self.file.plan(self._slot)
        # A crowd is patient, or a planner that is merely slow would have them all planning.
        if plan is None or abs(monotonic() - plan.time) > SILENT_AFTER + plan.watchers * 0.003:
            return None, None
        if plan.limit > self._record.limit or not self.file.is_locked(plan.slot):
            return None, None
        self._agreed, self.floors_fit = plan.limit, plan.floors_fit
        self.others_dials = max(plan.dials - self._record.dials, 0)
        return plan, order if plan.time > self._grew_at else None

    def _follow(self, plan: Plan, order: Order | None) -> Order:
        """The more there are, the less often each looks. Together they soon miss the planner."""
        self.plans = False
        self._planner.stop()
        if self.held:
            self.pause = min(max(plan.watchers * 0.002, PERIOD), LONGEST_HOLDING)
        else:
            self.pause = min(max(plan.watchers * 0.01, PERIOD), LONGEST_WAITING)
            self.pause *= entropy.uniform(0.7, 1)
        record = self._record = self._record._replace(pause=0.0 if self.held else self.pause)
        self._publish()
        news = record.held, record.need > record.kept
        # A newcomer to a long line changes nothing yet.
        if news != self._told and (self._told or record.held or plan.watchers <= 2 * plan.limit):
            addresses.wake(wake_name(self._key, plan.address))
        self._told = news
        return order or Order(record.kept, record.held)

    def _make_plan(self) -> Order | None:
        self._record = self._record._replace(pause=0.0)
        planner, may_take = self._planner, self._read()
        was_planning, self.plans = self.plans, not (may_take and planner.is_plenty())
        orders, to_wake = planner.plan(may_take=may_take) if self.plans else ({}, planner.stop())
        if self.plans or was_planning:
            address, watchers = self._record.address or self._slot, planner.watchers * self.plans
            dials, fit = min(planner.dials, planner.limit), planner.floors_fit
            plan = Plan(self._slot, address, planner.limit, watchers, dials, fit, planner.time)
            self.file.write_plan(plan, orders)
        self._wake(to_wake)
        pause = SHORTEST_TURN if to_wake or planner.turn < 4 * PERIOD else PERIOD
        self.pause = max(pause, planner.watchers * 0.0003)  # as each look reads every record
        self._told = None
        return orders.get(self._slot, Order(self._record.kept, self.held)) if self.plans else None

    def _ceiling(self) -> int:
        """By its order; or else, by what is left once those who are waiting have theirs."""
        self._mend(relock=False)
        plan, order = self._plan()
        if plan is not None and plan.watchers and self._record.heartbeat:
            return order.ceiling if order else self.held
        may_take, planner = self._read(), self._planner
        return self.held + may_take * (planner.free - planner.wanted(but_for=self._slot))

    def _read(self) -> bool:
        """Read all the records, and say whether new places may be taken."""
        if (header := self.file.header()) is None:
            self.file.write_header(header := Header(False, self._key))
        self._publish()
        (planner := self._planner).read(self.file, self._key, self._slot, self._record)
        self._agreed, self.floors_fit = planner.limit, planner.floors_fit
        self.others_dials = planner.dials - self._record.dials
        settled = header.settled and not self._may_be_left_behind
        return (settled or self._settle()) and not self._unlocked

    def _wake(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if slot != self._slot:
                addresses.wake(wake_name(self._key, self._planner.records[slot].address or slot))

    def _numbers(self) -> set[int]:
        """Those of the others' addresses, whatever file they have and whatever the records say."""
        numbers = (name.partition("-")[2] for name in wake_names(self._key, self.users))
        return {int(n) for n in numbers if n.isdigit()} - {self._record.address or self._slot}

    # Mending

    def _mend(self, *, relock: bool) -> None:
        """Locks are lost with a file, and whenever any code in this process opens and closes it."""
        self.trouble = None
        for path in {self._home, self._location.path}:
            with suppress(OSError, PoolError):
                if identity(os.lstat(path)) != self.file.identity:
                    with self._location.open(path) as file:
                        if file.is_in_use():  # as by the first release, which cannot ask for ours
                            self._move_to(file)
        if self._unlocked or (relock and monotonic() - self._relocked_at > SILENT_AFTER):
            self._relock()

    def _relock(self) -> None:
        self._relocked_at = monotonic()
        self.file.try_lock(self._slot, self)
        lost = {p for p in self._places if not self.file.try_lock(FIRST_PLACE + p, self)}
        self._places -= lost
        self._unlocked += len(lost)
        while self._unlocked and self._lock_a_place(self._record.limit):
            self._unlocked -= 1

    def _move_to(self, file: BudgetFile) -> None:
        if (header := file.header()) and header.key == self._key:
            listener = listen(self._location, file)
            self.listener.close()
            old, self.file, self.listener = self.file, file.share(), listener
            listener.serve(self.users, self._answer)
            self._publish()
            self._let_go(old)
            self._relock()

    def _settle(self) -> bool:
        """A new file may replace a deleted one, whose users must first bring their places over."""
        away = [n for n in self._numbers() if n < MOST_PROCESSES and not self.file.is_locked(n)]
        if not away:
            self.file.write_header(Header(True, self._key))
            self._may_be_left_behind = False
            return True
        if self.file.is_deleted():  # they can come only to one that has a name
            with suppress(OSError, PoolError), self._location.create(self._home) as file:
                self._move_to(file)
        for number in away:
            addresses.wake(wake_name(self._key, number))
        self.trouble = REPLACED.format(self._home)
        return False

    # Its own part of the file

    def _take_slot(self) -> None:
        """If another user has bound the address of every free slot, any other address will do."""
        for slot, record in self.file.records().items():
            ours = record.pid == os.getpid() and not self.file.is_locked(slot)
            alive = ours and is_alive(self.file, self._key, slot, record)
            if alive and self.file.records().get(slot) == record:  # else it was just leaving
                raise self._location.refusal("another interpreter in this process is using it")
        for address in 0, entropy.randrange(MOST_PROCESSES, 2**32):
            for slot in range(MOST_PROCESSES):
                if not self.file.try_lock(slot, self):
                    continue
                if (sock := addresses.bind(wake_name(self._key, address or slot))) is not None:
                    self._slot, self.socket = slot, sock
                    self._record = self._record._replace(address=address)
                    return
                self.file.unlock(slot, self)
        raise self._location.refusal(f"{MOST_PROCESSES:,} processes already share it")

    def _lock_a_place(self, limit: int) -> bool:
        start = entropy.randrange(limit)
        for place in chain(range(start, limit), range(start)):
            if place not in self._places and self.file.try_lock(FIRST_PLACE + place, self):
                self._places.add(place)
                return True
        return False

    def _let_go(self, file: BudgetFile) -> None:
        for byte in *(FIRST_PLACE + place for place in self._places), self._slot:
            file.unlock(byte, self)
        file.close()

    def _publish(self) -> None:
        with suppress(OSError):  # the locks hold without it
            self.file.write_record(self._slot, self._record)
