"""One budget in one process: which of its pools holds what, and the thread that moves places.

A pool asks from inside its own lock, so nothing here calls a pool while holding the ledger's. While
nobody waits, in this process or another, the thread sleeps.
"""

import logging
import socket
import threading
from asyncio import TimerHandle, get_running_loop
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Protocol

from .._runtime import addresses
from .._runtime.loops import new_loop_thread
from .._runtime.quiesce import note_woken
from .._runtime.shield import shielded
from .._runtime.threads import unless_short
from .._runtime.ticker import post
from .._state.limiter import Claim
from .._state.lock import PoolLock
from .allocation import SHORTEST_TURN, allocate, own_target, turn
from .file import BudgetFile
from .member import Member

PERIOD = 0.05
"""Seconds between looks while anyone waits, and for which a refusal stands."""

TROUBLE_LASTS = 1.0
"""Seconds after which trouble with the file is worth a warning."""


class Holder(Protocol):
    """A pool, as its budget sees it. Both calls come from the budget's thread."""

    def claim(self) -> Claim: ...

    def meet(self, target: float) -> None: ...


class Share:
    """One pool's part in a budget. Its fields are guarded by the ledger's lock.

    All methods but `join` are called under the pool's lock.
    """

    def __init__(self, ledger: "Ledger", limit: int, holder: Holder) -> None:
        self.ledger, self.limit, self.holder = ledger, limit, holder
        self.held = 0
        self.target = inf
        self.since = 0.0  # when its turn, or its wait for one, began
        self.refused_until = 0.0  # also read without the lock
        self.ready = False  # it has joined, and the thread runs; set by `join`, without the lock

    @property
    def refused(self) -> bool:
        return monotonic() < self.refused_until

    @property
    def trouble(self) -> str | None:
        return member.trouble if (member := self.ledger.member) else None

    def join(self) -> None:
        self.ready = self.ledger.join(self)

    def take(self, *, needed: bool) -> bool:
        return self.ledger.take(self, needed)

    def give_back(self) -> None:
        self.ledger.give_back(self)

    def ask(self) -> None:
        self.ledger.ask(self)

    def leave(self) -> None:
        self.ledger.leave(self)


class Ledger:
    def __init__(self, file: BudgetFile | None, account: object) -> None:
        # While the file is open its account must be found, or a second descriptor would be opened.
        self._file, self._account = file, account
        self._mutex = threading.Lock()  # guards all that follows
        self.lock = PoolLock(self._mutex, shielded)  # the way to it from outside a pool's lock
        self.member: Member | None = None
        self._agent: _Agent | None = None
        self._shares: set[Share] = set()
        self._asking: set[Share] = set()
        self._limit = 0
        self._held = 0
        self._watching = False  # the agent has a timer
        self._released = False  # since its last look
        self._plenty = False  # at which there were more free places than anyone needed

    def join(self, share: Share) -> bool:
        """Raises `PoolError` if the file cannot be used. False if no thread can start just now."""
        agent = self.lock.run(self._join, share)
        return agent is not None and agent.start()

    def _join(self, share: Share) -> "_Agent":
        if self._agent is None:
            self.member = None if self._file is None else Member(self._file, share.limit)
            self._agent = _Agent(self, self.member.socket if self.member else None)
        self._shares.add(share)
        self._set_limit()
        return self._agent

    def leave(self, share: Share) -> None:
        with self._mutex:
            self._shares.discard(share)
            self._asking.discard(share)
            if self._shares:
                self._set_limit()
            elif self._agent is not None:
                if self.member is not None:
                    self.member.leave()
                self._agent.stop()
                self._agent, self.member, self._watching = None, None, False

    def take(self, share: Share, needed: bool) -> bool:
        with self._mutex:
            # While pools compete, only the agent's decision lets one grow.
            competing = bool(self._asking) and not self._plenty
            taken = (
                share.held < share.target
                and (not competing or (needed and share.target < inf))
                and share in self._shares
                and self._held < self._limit
                and (self.member is None or self.member.take(needed=needed))
            )
            if taken:
                self._count(share, 1)
            elif needed:
                share.refused_until, self._plenty = monotonic() + PERIOD, False
            return taken

    def give_back(self, share: Share) -> None:
        with self._mutex:
            self._count(share, -1)
            share.refused_until, self._released = 0.0, True
            if self.member is not None:
                self.member.give_back()
            if self._agent is not None and (self._watching or self._asking):
                self._agent.wake()

    def ask(self, share: Share) -> None:
        """One that has some places must still be waiting a moment later."""
        with self._mutex:
            if share not in self._asking and self._agent is not None:
                self._asking.add(share)
                if not share.held:
                    share.since = monotonic()
                self._agent.wake(PERIOD / 2 if share.held else 0)

    def _set_limit(self) -> None:
        self._limit = min(share.limit for share in self._shares)
        if self.member is not None:
            self.member.limit = self._limit

    def _count(self, share: Share, change: int) -> None:
        share.held += change
        self._held += change
        if 0 in (share.held, share.held - change):
            share.since = monotonic()

    # The agent's two steps, each under the lock

    def involved(self) -> list[Share]:
        return [s for s in self._shares if s.held or s.target < inf or s in self._asking]

    def decide(self, shares: list[Share], claims: list[Claim], woken: bool) -> float | None:
        """Set each share's target. Gives the time until the next look, if there is to be one."""
        moment, member = monotonic(), self.member
        claims = [c._replace(since=s.since) for s, c in zip(shares, claims, strict=True)]
        self._asking -= {s for s, c in zip(shares, claims, strict=True) if c.need <= c.kept}
        self._asking |= {s for s, c in zip(shares, claims, strict=True) if c.need > c.kept}
        self._asking &= self._shares
        total, allowed, first = _total(claims), self._limit, not self._watching
        if member is not None:
            allowed = member.negotiate(total, woken=woken, released=self._released)
            if first:  # others are waking too, and may have places that they do not need
                allowed = max(allowed, min(total.kept, total.need))
        self._released = False
        others_wait = member is not None and member.others_wait and self._held > 0
        self._watching = bool(self._asking or others_wait or allowed < total.kept)
        free = self._limit - self._held if member is None else member.free
        wanted = sum(max(claim.need - claim.kept, 0) for claim in claims)
        self._plenty = free > wanted and not others_wait
        rationed = self._watching and not self._plenty
        targets = allocate(allowed, claims, moment)
        for index, (share, claim) in enumerate(zip(shares, claims, strict=True)):
            target = own_target(allowed, claims, index, moment) if claim.stuck else targets[index]
            share.target = target if rationed and (claim.kept or claim.need) else inf
            if share.target > share.held:
                share.refused_until = 0.0
        if not self._watching:
            if member is not None:
                member.rest()
            return None
        shortest_turn = min(turn(allowed, claims), member.turn() if member else inf)
        hurried = first or (any(claim.need > claim.kept == 0 for claim in claims) and total.kept)
        return SHORTEST_TURN if hurried or (total.kept and shortest_turn < 4 * PERIOD) else PERIOD


def _total(claims: list[Claim]) -> Claim:
    holding = [claim for claim in claims if claim.kept]
    return Claim(
        kept=sum(claim.kept for claim in claims),
        need=sum(claim.need for claim in claims),
        waiting=sum(claim.waiting for claim in claims),
        stuck=bool(holding) and all(claim.stuck for claim in holding),
        resting=bool(holding) and all(claim.resting and not claim.waiting for claim in claims),
    )


class _Agent:
    """A loop of its own, which no user's coroutine can block."""

    def __init__(self, ledger: Ledger, sock: socket.socket | None) -> None:
        self._ledger, self._socket = ledger, sock
        self._thread = new_loop_thread("shardpool-budget")
        # Used only on the loop.
        self._timer: TimerHandle | None = None
        self._woken = self._stopped = False
        self._troubled_at: float | None = None

    def start(self) -> bool:
        if self._thread.loop is None:
            if (loop := unless_short(lambda: shielded(self._thread.start))) is None:
                return False
            ids: list[int] = []
            post(loop, self._listen, ids)
            note_woken(ids)
        return True

    def wake(self, delay: float = 0) -> None:
        if self._thread.loop is not None:
            post(self._thread.loop, self._look_within, delay)

    def stop(self) -> None:
        if self._thread.loop is not None:
            post(self._thread.loop, self._stop)
        elif self._socket is not None:
            addresses.unbind(self._socket)

    def _stop(self) -> None:
        self._stopped = True
        if self._socket is not None:
            get_running_loop().remove_reader(self._socket)
            addresses.unbind(self._socket)
        self._thread.stop_soon()

    def _listen(self, ids: list[int]) -> None:
        ids.append(threading.get_native_id())
        if self._socket is not None and not self._stopped:
            get_running_loop().add_reader(self._socket, self._on_wake, self._socket)
        self._look_within(0)

    def _on_wake(self, sock: socket.socket) -> None:
        with suppress(OSError):
            for _ in range(100):
                sock.recv(1)
        self._woken = True
        self._look_within(0)

    def _look_within(self, seconds: float) -> None:
        loop = get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._look)

    def _look(self) -> None:
        ledger, woken = self._ledger, self._woken
        self._timer, self._woken = None, False
        if self._stopped or (shares := ledger.lock.run(ledger.involved)) is None:
            return
        pause: float | None = PERIOD  # in case of an error
        try:
            claims = [share.holder.claim() for share in shares]
            pause = ledger.lock.run(ledger.decide, shares, claims, woken)
            for share in shares:
                share.holder.meet(share.target)
        finally:
            if pause is not None:
                self._look_within(pause)
        self._warn(member.trouble if (member := ledger.member) else None)

    def _warn(self, trouble: str | None) -> None:
        if trouble is None or self._troubled_at is None:
            self._troubled_at = None if trouble is None else monotonic()
        elif monotonic() - self._troubled_at >= TROUBLE_LASTS:
            self._troubled_at = inf  # once for each spell
            logging.getLogger("shardpool").warning("%s", trouble)
