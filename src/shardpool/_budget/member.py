"""This process among those that share a budget's file. Guarded by its ledger's lock."""

import os
import socket
from contextlib import suppress
from time import monotonic

from .._errors import PoolError
from .._runtime import addresses
from .._runtime.addresses import MOST_PROCESSES
from .._state.limiter import Claim
from .._state.pacer import entropy
from .allocation import allocate, own_target, turn
from .file import FIRST_PLACE, BudgetFile, Header, Record

SILENT_AFTER = 0.25
"""Seconds without a heartbeat after which a process is neither waited for nor counted on."""

MOURNING = 0.1
"""Seconds for which a dead process's places stay unused: its locks may go before its sockets."""


def is_alive(file: BudgetFile, slot: int, record: Record) -> bool:
    """By its lock; or, since that can be lost and a process cannot see its own, by its address."""
    if file.is_locked(slot):
        return True
    if addresses.is_bound(file.key, slot):  # but a child that was forked in C may have kept that
        with suppress(OSError), open(f"/proc/{record.pid}/status", "rb") as status:
            return b"State:\tZ" not in status.read()
    return False


def is_watching(record: Record, moment: float) -> bool:
    return abs(moment - record.heartbeat) < SILENT_AFTER


class Member:
    """Joining takes a slot: a lock that shows it is alive, a record, and an address to wake it."""

    socket: socket.socket

    def __init__(self, file: BudgetFile, limit: int) -> None:
        self.limit = limit  # its own; `agreed` is the lowest of all, as last seen
        self.agreed = limit
        self.trouble: str | None = None  # what is wrong with the file, while something is
        self.others_wait = False
        self._file = file
        self._places: set[int] = set()
        self._unlocked = 0  # places in use whose locks were lost, and are yet to be replaced
        self._claim = Claim(since=monotonic())
        self._closing = 0
        self._heartbeat = self._woke_all_at = 0.0
        self._deaths: dict[tuple[int, int], float] = {}  # by slot and pid: when first seen
        self._others: dict[int, Record] = {}
        try:
            if not file.is_current():
                file.reopen()
            self._key = file.key
            self._refuse_second_interpreter()
            self._take_slot()
            self._publish()
        except OSError as error:
            raise file.refusal(error.strerror) from error

    @property
    def held(self) -> int:
        return len(self._places) + self._unlocked

    @property
    def free(self) -> int:
        """As last seen."""
        return self.agreed - self.held - sum(each.held for each in self._others.values())

    def leave(self) -> None:
        """The caller unbinds the socket."""
        with suppress(OSError):
            self._file.write(self._slot, None)
            self._file.unlock(self._slot)

    def take(self, *, needed: bool) -> bool:
        """Lock a place, unless there is none, or it is another process's due."""
        if not self._look() or self.free <= 0:
            return False
        mine = Claim(self.held, max(self._claim.need, self.held + 1), since=self._claim.since)
        if self.others_wait and not (needed and self._target(mine) > self.held):
            return False
        try:
            if not self._lock_a_place(self.agreed):
                self._wake_all()  # the records have missed someone
                return False
        except OSError as error:
            self.trouble = str(self._file.refusal(error.strerror))
            return False
        self._changed(by=1)
        return True

    def give_back(self) -> None:
        place = None
        if self._unlocked:
            self._unlocked -= 1
        else:
            self._places.remove(place := max(self._places))  # in case the limit has been lowered
        self._closing = max(self._closing - 1, 0)
        self._changed(by=-1)  # first, or a process stopped here would seem to have it still
        if place is not None:
            with suppress(OSError):
                self._file.unlock(FIRST_PLACE + place)

    def negotiate(self, claim: Claim, *, woken: bool, released: bool) -> int:
        """Publish what this process needs, and say how many places it should have."""
        began_to_starve = claim.need > claim.kept == 0 and self._claim.need == 0
        self._claim = claim._replace(since=monotonic() if began_to_starve else self._claim.since)
        self._closing, self._heartbeat = max(self.held - claim.kept, 0), monotonic()
        self._look(relock=woken)
        self._try_to_publish()
        claims = self._claims()
        crowded = sum(each.kept for each in claims) + claim.kept > self.agreed
        targets = allocate(self.agreed, [*claims, self._claim], moment := monotonic())
        for (slot, other), target in zip(self._others.items(), targets, strict=False):
            if is_watching(other, moment):
                due = released and target > other.kept
            else:
                due = other.held > 0 and (claim.need > claim.kept or crowded)
            if due:
                addresses.wake(self._key, slot)
        return self._target(self._claim)

    def turn(self) -> float:
        return turn(self.agreed, self._claims())

    def rest(self) -> None:
        """Stop watching. From now on, whoever wants something must wake this process."""
        self._claim, self._heartbeat = Claim(since=self._claim.since), 0.0
        self._try_to_publish()

    # The others

    def _claims(self) -> list[Claim]:
        moment = monotonic()
        return [
            Claim(r.kept, r.need, r.waiting, r.stuck, r.resting, r.since)
            if is_watching(r, moment)
            else Claim(r.held, r.held, stuck=True)
            for r in self._others.values()
        ]

    def _target(self, mine: Claim) -> int:
        return own_target(self.agreed, [mine, *self._claims()], 0, monotonic())

    def _look(self, *, relock: bool = False) -> bool:
        """Read the file, mending it if need be. Says whether new places may be taken."""
        self.trouble = None
        try:
            self._follow_the_path()
            if relock or self._unlocked:
                self._relock()
            header, records = self._file.read()
            if header is None:
                self._file.write_header(header := Header(False, self._key))
            if records.pop(self._slot, None) is None:
                self._publish()
            self._note_others(records)
            return (header.settled or self._settle()) and not self._unlocked
        except OSError as error:
            self.trouble = str(self._file.refusal(error.strerror))
            return False

    def _note_others(self, records: dict[int, Record]) -> None:
        moment, deaths = monotonic(), {}
        self._others, self.agreed = {}, self.limit
        for slot, record in records.items():
            only_waits = not record.held and is_watching(record, moment)
            if only_waits or is_alive(self._file, slot, record):
                self._others[slot], self.agreed = record, min(self.agreed, record.limit)
            elif record.held:
                died = deaths[slot, record.pid] = self._deaths.get((slot, record.pid), moment)
                if moment - died < MOURNING:
                    self._others[slot] = record._replace(heartbeat=0.0)
        self._deaths = deaths
        watching = (each for each in self._others.values() if is_watching(each, moment))
        self.others_wait = any(each.need > each.kept for each in watching)

    # Mending

    def _follow_the_path(self) -> None:
        """Move to the file that has replaced ours. If that cannot be used, ours still serves."""
        if self._file.is_current():
            return
        try:
            self._file.reopen()
        except PoolError as error:
            self.trouble = str(error)
        else:
            self._relock()

    def _relock(self) -> None:
        """Locks are lost with a file, and whenever any code in this process opens and closes it."""
        self._file.try_lock(self._slot)
        lost = {place for place in self._places if not self._file.try_lock(FIRST_PLACE + place)}
        self._places -= lost
        self._unlocked += len(lost)
        while self._unlocked and self._lock_a_place(self.limit):
            self._unlocked -= 1

    def _settle(self) -> bool:
        """A new file may replace a deleted one, whose users must first bring their places over."""
        slots = self._wake_all()
        if slots is not None and all(map(self._file.is_locked, slots)):
            self._file.write_header(Header(True, self._key))
            return True
        self.trouble = f"{self._file.path!r} was replaced, and a process still uses the old one"
        return False

    def _wake_all(self) -> list[int] | None:
        """Gives their slots; or None if it is too soon, as those woken may be waking us."""
        if monotonic() - self._woke_all_at < MOURNING / 4:
            return None
        self._woke_all_at = monotonic()
        slots = [slot for slot in addresses.bound_in(self._key) if slot != self._slot]
        for slot in slots:
            addresses.wake(self._key, slot)
        return slots

    # Its own part of the file

    def _refuse_second_interpreter(self) -> None:
        for slot, record in self._file.read()[1].items():
            ours = record.pid == os.getpid() and not self._file.is_locked(slot)
            if ours and is_alive(self._file, slot, record):
                raise self._file.refusal("another interpreter in this process is using it")

    def _take_slot(self) -> None:
        for slot in range(MOST_PROCESSES):
            if (sock := addresses.bind(self._key, slot)) is None:
                continue
            if self._file.try_lock(slot):
                self._slot, self.socket = slot, sock
                return
            addresses.unbind(sock)
        raise self._file.refusal(f"{MOST_PROCESSES:,} processes already share it")

    def _lock_a_place(self, limit: int) -> bool:
        start = entropy.randrange(limit)
        for place in (*range(start, limit), *range(start)):
            if place not in self._places and self._file.try_lock(FIRST_PLACE + place):
                self._places.add(place)
                return True
        return False

    def _changed(self, *, by: int) -> None:
        if 0 in (self.held, self.held - by):  # its turn begins or ends
            self._claim = self._claim._replace(since=monotonic())
        self._claim = self._claim._replace(stuck=False, resting=False)
        self._try_to_publish()

    def _try_to_publish(self) -> None:
        with suppress(OSError):  # the locks hold without it
            self._publish()

    def _publish(self) -> None:
        claim = self._claim._replace(kept=self.held - self._closing)
        record = Record(os.getpid(), self.limit, self.held, *claim, self._heartbeat)
        self._file.write(self._slot, record)
