"""One budget in one process: which of its pools holds what. It counts in memory, and does no I/O.

A pool calls it from inside its own lock, so nothing here calls a pool. A place that a pool takes
must be confirmed by the budget's thread, which alone touches the file, before the dial begins.
"""

import threading
from collections import Counter
from collections.abc import Callable
from itertools import islice
from math import inf
from time import monotonic
from typing import NamedTuple, Protocol

from .._core.lock import PoolLock
from .._core.share import Demand, Place
from .._runtime.helpers import shielded
from .allocation import allocate, is_plenty, turn
from .file import Order

REFUSAL_STANDS = 0.05
"""Seconds for which a pool that was refused a place does not try again by itself."""


class BudgetedPool(Protocol):
    """A pool, as its budget sees it. The calls come from the budget's thread."""

    def demand(self) -> Demand: ...

    def meet(self, target: float) -> None: ...

    def describe(self, *, holders: bool) -> object: ...


class BudgetThread(Protocol):
    """The `Keeper`, as the ledger sees it."""

    trouble: str | None

    def start(self) -> bool: ...

    def wake(self, delay: float = 0) -> None: ...

    def stop(self) -> None: ...


class Share:
    """One pool's part in a budget. Its fields are written under the ledger's lock.

    All methods but `join` are called under the pool's lock.
    """

    def __init__(self, ledger: "Ledger", limit: int, holder: BudgetedPool) -> None:
        self.ledger, self.limit, self.holder = ledger, limit, holder
        self.held = self.dials = self.floor = 0
        self.target = inf
        self.since = 0.0  # when its turn, or its wait for one, began
        self.refused_until = 0.0
        self.ready = False  # it has joined, and the thread runs; set by `join`, without the lock

    @property
    def refused(self) -> bool:
        return monotonic() < self.refused_until

    @property
    def may_dial(self) -> bool:
        return self.ledger.may_dial(self.dials, self.ledger.dials)

    @property
    def trouble(self) -> str | None:
        return keeper.trouble if (keeper := self.ledger.keeper) else None

    def join(self) -> None:
        """Raises `PoolError` if the file cannot be used. Not `ready` if no thread can start."""
        keeper = self.ledger.lock.run(self._join)
        self.ready = keeper is not None and keeper.start()

    def _join(self) -> BudgetThread:
        ledger = self.ledger
        if ledger.keeper is None:
            ledger.keeper = ledger.new_keeper(ledger)
        if self not in ledger.shares:
            ledger.shares.add(self)
            ledger.count_limit(self.limit, 1)
        return ledger.keeper

    def leave(self) -> None:
        self.set_floor(0)
        with (ledger := self.ledger).mutex:
            if self in ledger.shares:
                ledger.shares.remove(self)
                ledger.holding.discard(self)
                ledger.asking.pop(self, None)
                ledger.count_limit(self.limit, -1)
            if not ledger.shares and ledger.keeper is not None:
                ledger.keeper.stop()
                ledger.keeper, ledger.watching, ledger.ceiling = None, False, None

    def take(self, *, needed: bool) -> Place | None:
        with (ledger := self.ledger).mutex:
            if not (self in ledger.shares and ledger.may_grow(self, needed)):
                if needed:
                    self.refused_until = monotonic() + REFUSAL_STANDS
                return None
            ledger.count(self, 1)
            self.dials, ledger.dials = self.dials + 1, ledger.dials + 1
            place = Place(granted=None if ledger.has_file else True)
            if ledger.has_file:
                ledger.unconfirmed.append((self, place))
                ledger.wake()
            return place

    def dial_ended(self) -> None:
        with (ledger := self.ledger).mutex:
            self.dials, ledger.dials = self.dials - 1, ledger.dials - 1
            if ledger.has_file and not ledger.watching:
                ledger.wake()

    def give_back(self, place: Place) -> None:
        with (ledger := self.ledger).mutex:
            if place.granted is not False:
                place.granted, self.refused_until = False, 0.0
                ledger.count(self, -1)
                if ledger.has_file or ledger.watching or ledger.asking:
                    ledger.wake()

    def set_floor(self, floor: int) -> None:
        if floor == self.floor:
            return
        with (ledger := self.ledger).mutex:
            if self in ledger.shares:
                ledger.floor += floor - self.floor
                ledger.unused_floor += max(floor - self.held, 0) - max(self.floor - self.held, 0)
                self.floor = floor
                (ledger.floored.add if floor else ledger.floored.discard)(self)
                ledger.wake()

    def ask(self) -> None:
        """One that has some places must still be waiting a moment later."""
        with (ledger := self.ledger).mutex:
            if self not in ledger.asking and self in ledger.shares:
                ledger.asking[self] = None
                if self.held <= self.floor:
                    self.since = monotonic()
                if ledger.ceiling is None:
                    ledger.ceiling = inf
                if len(ledger.asking) <= ledger.limit:  # else it is far back in the line
                    ledger.wake(REFUSAL_STANDS / 2 if self.held else 0)


class Totals(NamedTuple):
    """The ledger at one moment."""

    held: int
    charged: int
    limit: int
    floor: int
    dials: int
    unconfirmed: list[tuple[Share, Place]]


class Ledger:
    def __init__(self, new_keeper: Callable[["Ledger"], BudgetThread], *, has_file: bool) -> None:
        self.new_keeper, self.has_file = new_keeper, has_file
        self.mutex = threading.Lock()  # guards all that follows
        self.lock = PoolLock(self.mutex, shielded)  # the way to it from outside a pool's lock
        self.keeper: BudgetThread | None = None
        self.dials = 0
        self.shares: set[Share] = set()
        self._limits: Counter[int] = Counter()
        self.floored: set[Share] = set()
        self.holding: set[Share] = set()  # those with places, or a target
        self.asking: dict[Share, None] = {}  # in order of asking
        self.unconfirmed: list[tuple[Share, Place]] = []
        self.limit = self._held = self.floor = 0
        self.unused_floor = 0  # places that are kept for floors, with no connection in them
        # As of the thread's last look:
        self._others_dials = 0
        self._all_floors_fit = True
        self.watching = False  # it has a timer
        self.ceiling: float | None = None  # on this process's places; None while there is plenty

    @property
    def _floors_fit(self) -> bool:
        return self._all_floors_fit and self.floor <= self.limit

    @property
    def _charged(self) -> int:
        return self._held + self.unused_floor * self._floors_fit

    def may_dial(self, own: int, in_process: int) -> bool:
        """Any dial may hang, and then keeps its place. So a pool has its share of them in flight,
        or two, and a second only while they take under half of the limit. Needs no lock.
        """
        share = max(self.limit // max(len(self.shares), 1), 2)
        return not own or (own < share and 2 * (in_process + self._others_dials) < self.limit)

    # For a share, each under the lock

    def may_grow(self, share: Share, needed: bool) -> bool:
        room = self.limit if self.ceiling is None else min(self.ceiling, self.limit)
        if self._floors_fit and share.held < share.floor:
            return self._held < room
        if self.ceiling is not None and self.asking and not (needed and share.target < inf):
            return False  # while pools compete, only the thread's decision lets one grow
        return share.held < share.target and self._charged < room

    def wake(self, delay: float = 0) -> None:
        if self.keeper is not None:
            self.keeper.wake(delay)

    def count_limit(self, asked: int, change: int) -> None:
        self._limits += {asked: change}
        if self.limit != (limit := min(self._limits, default=0)):
            self.limit = limit
            self.wake()

    def count(self, share: Share, change: int) -> None:
        before = share.held
        share.held += change
        self._held += change
        self.unused_floor += max(share.floor - share.held, 0) - max(share.floor - before, 0)
        self.holding.add(share)
        if min(before, share.held) == share.floor * self._floors_fit:
            share.since = monotonic()
            if share in self.asking:  # to the back of the line
                self.asking[share] = self.asking.pop(share)
        if not share.held and share.target == inf:
            self.holding.remove(share)

    # For the thread, each under the lock

    def holders(self) -> list[BudgetedPool]:
        return [share.holder for share in self.shares]

    def totals(self) -> Totals:
        unconfirmed, self.unconfirmed = self.unconfirmed, []
        floor = min(self.floor, self.limit + 1)
        return Totals(self._held, self._charged, self.limit, floor, self.dials, unconfirmed)

    def confirm(self, totals: Totals, locked: int, others_dials: int, floors_fit: bool) -> None:
        """Deny the newest places, until those that are left have locks, and floors theirs too."""
        self._others_dials, self._all_floors_fit = others_dials, floors_fit
        held, charged, denied = totals.held, totals.charged, Counter[Share]()
        for in_floor in False, True:
            for share, place in reversed(totals.unconfirmed):
                if place.granted is not None:
                    continue
                if not in_floor and self._floors_fit and share.held <= share.floor:
                    continue
                short = (held if in_floor else charged) > locked
                others = share.dials - denied[share] - 1, self.dials - denied.total() - 1
                place.granted = not short and self.may_dial(*others)
                if not place.granted:
                    held, charged = held - 1, charged - 1
                    denied[share] += 1
                    self.count(share, -1)
                    share.refused_until = monotonic() + REFUSAL_STANDS * short

    def involved(self, asked: bool) -> list[Share] | None:
        """Those to ask for their demands, if any. Of a long line, only the front can be next."""
        if not (asked or self.watching or self.asking):
            return None
        front = islice(self.asking, 2 * self.limit)
        return list({*self.holding, *(self.floored if self._floors_fit else ()), *front})

    def total(self, shares: list[Share], demands: list[Demand]) -> tuple[Demand, int]:
        """Complete the pools' demands. Gives the process's, and how many places are closing."""
        for i, (share, demand) in enumerate(zip(shares, demands, strict=True)):
            if demand.need <= demand.kept:
                self.asking.pop(share, None)
            elif share in self.shares:
                self.asking[share] = None
            floor = share.floor * self._floors_fit
            kept, need = max(demand.kept, floor), max(demand.need, floor)
            demands[i] = demand._replace(kept=kept, need=need, since=share.since, floor=floor)
        above = [demand for demand in demands if demand.kept > demand.floor]
        behind = len(self.asking) - sum(share in self.asking for share in shares)
        total = Demand(
            kept=sum(demand.kept for demand in demands),
            need=sum(demand.need for demand in demands) + behind,
            waiting=sum(demand.waiting for demand in demands) + behind,
            stuck=bool(above) and all(demand.stuck for demand in above),
            resting=bool(above)
            and all(demand.resting for demand in above)
            and not any(demand.waiting for demand in demands),
            floor=self.floor * self._floors_fit,
        )
        closing = (max(s.held - c.kept, 0) for s, c in zip(shares, demands, strict=True))
        return total, sum(closing)

    def decide(
        self, shares: list[Share], demands: list[Demand], order: Order | None
    ) -> tuple[list[Share], bool]:
        """Set the targets. Gives those to tell, and whether to look again."""
        wanted = sum(max(demand.need - demand.kept, 0) for demand in demands)
        if order is None and not is_plenty(self.limit - self._charged, wanted):
            order = Order(self.limit, self.limit)
        self.watching = bool(self.asking or (order and self._charged))
        self.ceiling = order.ceiling if order and self.watching else None
        allowed = order.target if order else self.limit
        length = turn(
            allowed, sum(c.starves for c in demands) + max(len(self.asking) - len(demands), 0)
        )
        targets, to_tell = allocate(allowed, demands, monotonic() - length), []
        for share, demand, target in zip(shares, demands, targets, strict=True):
            rationed = self.ceiling is not None and (demand.kept or target)
            before, share.target = share.target, target if rationed else inf
            if share.target > share.held:
                share.refused_until = 0.0
            if share.target != before or share.target != share.held:
                to_tell.append(share)
            counts = share in self.shares and (share.held or share.target < inf)
            (self.holding.add if counts else self.holding.discard)(share)
        return to_tell, self.watching
