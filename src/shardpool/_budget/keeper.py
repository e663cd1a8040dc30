"""A budget's thread, which moves places between pools, and alone touches the file.

It runs a loop of its own, which no user's coroutine can block. While nobody dials, closes or waits,
in this process or another, it sleeps.
"""

import json
import threading
from asyncio import TimerHandle, get_running_loop, wrap_future
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from .._core.backend import entropy
from .._errors import PoolError
from .._runtime.helpers import on_helper, shielded
from .._runtime.loops.companions import new_loop_thread
from .._runtime.loops.thread import post
from .._runtime.lost_threads import note_woken
from .._runtime.peers import Reply
from .._runtime.threads import unless_short
from .allocation import SHORTEST_TURN
from .file import BudgetFile, Order
from .joining import FOR_THE_FILE, FOR_THE_HOLDERS, join
from .ledger import Ledger, Totals
from .location import Location
from .member import PERIOD, REPLACED, Member

JOIN_PATIENCE = 1.0
"""Seconds for which a pool's first caller waits to hear whether the file can be used."""


class _Stopped(Exception):
    """The last pool has left, and the ledger may have another thread by now."""


class Keeper:
    def __init__(self, ledger: Ledger, location: Location | None, kept: BudgetFile | None) -> None:
        self._ledger, self._location, self._kept = ledger, location, kept
        self._thread = new_loop_thread("shardpool-budget")
        self._ids: list[int] = []  # the thread's native id, once it has run
        self._due = False  # a look has been posted; set under the ledger's lock, cleared before one
        # Written only on the loop.
        self.trouble: str | None = None
        self._member: Member | None = None
        self._timer: TimerHandle | None = None
        self._woken = False

    # From any thread

    def start(self) -> bool:
        """Wait for an attempt to join the other processes, and raise what makes that hopeless."""
        if (
            loop := self._thread.loop or unless_short(lambda: shielded(self._thread.start))
        ) is None:
            return False
        if self._ids and (self._member or not self._location):
            return True
        outcome: SimpleQueue[PoolError | None] = SimpleQueue()
        if not post(loop, self._begin, outcome):
            return False
        error = None
        with suppress(Empty):  # the last pool has left meanwhile, or this is the loop's own thread
            error = outcome.get(timeout=JOIN_PATIENCE) if self._location else None
        note_woken(self._ids)
        if error is not None:
            raise error
        return True

    def wake(self, delay: float = 0) -> None:
        if self._thread.loop is not None and not self._due:
            self._due = not delay
            post(self._thread.loop, self._look_within, delay)
            if self._timer is None and self._ids:  # else it is busy anyway
                note_woken(self._ids)

    def stop(self) -> None:
        if self._thread.loop is not None:
            post(self._thread.loop, self._stop)

    # On the loop

    def _begin(self, outcome: SimpleQueue[PoolError | None]) -> None:
        self._ids[:] = [threading.get_native_id()]
        try:
            outcome.put(self._join(self._locked(lambda: self._ledger.limit)))
        except _Stopped:  # perhaps before there was a loop to stop
            outcome.put(None)
            self._stop()
        self._look_within(0)

    def _join(self, limit: int) -> PoolError | None:
        if (location := self._location) is None or self._member is not None:
            return None
        try:
            if (joined := join(location, self._kept)) is None:
                self.trouble = REPLACED.format(location.path)
                return None
            self._member = Member(location, *joined, self._answer, limit)
        except (OSError, PoolError) as error:
            refusal = error if isinstance(error, PoolError) else location.refusal(error)
            self.trouble = str(refusal)
            return refusal
        get_running_loop().add_reader(self._member.socket, self._on_wake, self._member)
        self._woken = True  # its limit may be the lowest
        return None

    async def _answer(self, question: bytes) -> Reply:
        if self._member is None:
            return b""
        if question == FOR_THE_FILE:
            return self._member.file.descriptor
        described: Future[bytes] = Future()  # on a helper, as a pool may wait for its loops
        on_helper("shardpool-status", partial(self._describe, question, described))
        return await wrap_future(described)

    def _describe(self, question: bytes, described: Future[bytes]) -> None:
        if described.set_running_or_notify_cancel():
            pools = self._ledger.lock.run(self._ledger.holders) or ()
            answers = [each.describe(holders=question == FOR_THE_HOLDERS) for each in pools]
            described.set_result(json.dumps(answers).encode())

    def _stop(self) -> None:
        member, self._member = self._member, None
        if member is not None:
            get_running_loop().remove_reader(member.socket)
            member.leave()
        self._thread.stop_soon()

    def _on_wake(self, member: Member) -> None:
        with suppress(OSError):
            for _ in range(100):
                member.socket.recv(1)
        self._woken = True
        self._look_within(0)

    def _look_within(self, seconds: float) -> None:
        loop = get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._look)

    def _locked(self, step: Callable[..., Any], *args: object) -> Any:
        def if_current() -> tuple[Any] | None:
            return (step(*args),) if self._ledger.keeper is self else None

        if (result := self._ledger.lock.run(if_current)) is None:
            raise _Stopped
        return result[0]

    def _look(self) -> None:
        self._timer, self._due = None, False
        pause: float | None = PERIOD  # in case of an error
        try:
            pause = self._share_out(self._confirm())
        except _Stopped:
            pause = None
        finally:
            if pause is not None:
                self._look_within(pause)
        if self._member is not None:  # whose own is cleared for a moment in each look
            self.trouble = self._member.trouble

    def _confirm(self) -> Totals:
        """Make the locks in the file match the ledger, and tell the dials that wait for theirs."""
        totals: Totals = self._locked(self._ledger.totals)
        if self._location is None:
            return totals
        outcome = 0, 0, True
        try:
            self._join(totals.limit)
            if (member := self._member) is not None:
                member.hold(totals)
                outcome = member.held, member.others_dials, member.floors_fit
        finally:
            self._locked(self._ledger.confirm, totals, *outcome)
            for _, place in totals.unconfirmed:
                if place.waker is not None:
                    place.waker.wake()
        return totals

    def _share_out(self, totals: Totals) -> float | None:
        """Give each pool its target. Gives the time until the next look, if there is to be one."""
        ledger, member, woken = self._ledger, self._member, self._woken
        self._woken = False
        locked = totals.limit if member is None else member.held
        unmet = totals.charged > min(locked, totals.limit)
        shares = self._locked(ledger.involved, woken or unmet or bool(member and member.plans))
        if shares is None:
            return None
        demands = [share.holder.demand() for share in shares]
        total, closing = self._locked(ledger.total, shares, demands)
        order = Order(0, 0) if self._location else None
        if member is not None:
            order = member.negotiate(total, closing, woken=woken)
        to_tell, watching = self._locked(ledger.decide, shares, demands, order)
        for share in to_tell:
            share.holder.meet(share.target)
        if member is None:
            pause = PERIOD * entropy.uniform(1, 4) if self._location else PERIOD
        elif watching or member.plans:
            if order is not None and member.held < min(order.ceiling, total.floor):
                return 0.001  # no dial may come to take the places of a floor
            watching, pause = True, member.pause
        else:
            member.rest()
        if not watching:
            return None
        return SHORTEST_TURN if total.kept and any(demand.starves for demand in demands) else pause
