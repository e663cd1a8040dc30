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
        self.ready = self.ledger.join(self)

    def take(self, *, needed: bool) -> Place | None:
        return self.ledger.take(self, needed)

    def dial_ended(self) -> None:
        self.ledger.dial_ended(self)

    def give_back(self, place: Place) -> None:
        self.ledger.give_back(self, place)

    def set_floor(self, floor: int) -> None:
        if floor != self.floor:
            self.ledger.set_floor(self, floor)

    def ask(self) -> None:
        self.ledger.ask(self)

    def leave(self) -> None:
        self.ledger.leave(self)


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
        self._new_keeper, self._has_file = new_keeper, has_file
        self._mutex = threading.Lock()  # guards all that follows
        self.lock = PoolLock(self._mutex, shielded)  # the way to it from outside a pool's lock
        self.keeper: BudgetThread | None = None
        self.dials = 0
        self._shares: set[Share] = set()
        self._limits: Counter[int] = Counter()
        self._floored: set[Share] = set()
        self._holding: set[Share] = set()  # those with places, or a target
        self._asking: dict[Share, None] = {}  # in order of asking
        self._unconfirmed: list[tuple[Share, Place]] = []
        self.limit = self._held = self._floor = 0
        self._unused_floor = 0  # places that are kept for floors, with no connection in them
        # As of the thread's last look:
        self._others_dials = 0
        self._all_floors_fit = True
        self._watching = False  # it has a timer
        self._ceiling: float | None = None  # on this process's places; None while there is plenty

    @property
    def _floors_fit(self) -> bool:
        return self._all_floors_fit and self._floor <= self.limit

    @property
    def _charged(self) -> int:
        return self._held + self._unused_floor * self._floors_fit

    def may_dial(self, own: int, in_process: int) -> bool:
        """Any dial may hang, and then keeps its place. So a pool has its share of them in flight,
        or two, and a second only while they take under half of the limit. Needs no lock.
        """
        share = max(self.limit // max(len(self._shares), 1), 2)
        return not own or (own < share and 2 * (in_process + self._others_dials) < self.limit)

    # For pools

    def join(self, share: Share) -> bool:
        """Raises `PoolError` if the file cannot be used. False if no thread can start just now."""
        keeper = self.lock.run(self._join, share)
        return keeper is not None and keeper.start()

    def _join(self, share: Share) -> BudgetThread:
        if self.keeper is None:
            self.keeper = self._new_keeper(self)
        if share not in self._shares:
            self._shares.add(share)
            self._count_limit(share, 1)
        return self.keeper

    def leave(self, share: Share) -> None:
        self.set_floor(share, 0)
        with self._mutex:
            if share in self._shares:
                self._shares.remove(share)
                self._holding.discard(share)
                self._asking.pop(share, None)
                self._count_limit(share, -1)
            if not self._shares and self.keeper is not None:
                self.keeper.stop()
                self.keeper, self._watching, self._ceiling = None, False, None

    def take(self, share: Share, needed: bool) -> Place | None:
        with self._mutex:
            if not (share in self._shares and self._may_grow(share, needed)):
                if needed:
                    share.refused_until = monotonic() + REFUSAL_STANDS
                return None
            self._count(share, 1)
            share.dials, self.dials = share.dials + 1, self.dials + 1
            place = Place(granted=None if self._has_file else True)
            if self._has_file:
                self._unconfirmed.append((share, place))
                self._wake()
            return place

    def _may_grow(self, share: Share, needed: bool) -> bool:
        room = self.limit if self._ceiling is None else min(self._ceiling, self.limit)
        if self._floors_fit and share.held < share.floor:
            return self._held < room
        if self._ceiling is not None and self._asking and not (needed and share.target < inf):
            return False  # while pools compete, only the thread's decision lets one grow
        return share.held < share.target and self._charged < room

    def dial_ended(self, share: Share) -> None:
        with self._mutex:
            share.dials, self.dials = share.dials - 1, self.dials - 1
            if self._has_file and not self._watching:
                self._wake()

    def give_back(self, share: Share, place: Place) -> None:
        with self._mutex:
            if place.granted is not False:
                place.granted, share.refused_until = False, 0.0
                self._count(share, -1)
                if self._has_file or self._watching or self._asking:
                    self._wake()

    def set_floor(self, share: Share, floor: int) -> None:
        with self._mutex:
            if share in self._shares and floor != share.floor:
                self._floor += floor - share.floor
                self._unused_floor += max(floor - share.held, 0) - max(share.floor - share.held, 0)
                share.floor = floor
                (self._floored.add if floor else self._floored.discard)(share)
                self._wake()

    def ask(self, share: Share) -> None:
        """One that has some places must still be waiting a moment later."""
        with self._mutex:
            if share not in self._asking and share in self._shares:
                self._asking[share] = None
                if share.held <= share.floor:
                    share.since = monotonic()
                if self._ceiling is None:
                    self._ceiling = inf
                if len(self._asking) <= self.limit:  # else it is far back in the line
                    self._wake(REFUSAL_STANDS / 2 if share.held else 0)

    def _wake(self, delay: float = 0) -> None:
        if self.keeper is not None:
            self.keeper.wake(delay)

    def _count_limit(self, share: Share, change: int) -> None:
        self._limits += {share.limit: change}
        if self.limit != (limit := min(self._limits, default=0)):
            self.limit = limit
            self._wake()

    def _count(self, share: Share, change: int) -> None:
        before = share.held
        share.held += change
        self._held += change
        self._unused_floor += max(share.floor - share.held, 0) - max(share.floor - before, 0)
        self._holding.add(share)
        if min(before, share.held) == share.floor * self._floors_fit:
            share.since = monotonic()
            if share in self._asking:  # to the back of the line
                self._asking[share] = self._asking.pop(share)
        if not share.held and share.target == inf:
            self._holding.remove(share)

    # For the thread, each under the lock

    def holders(self) -> list[BudgetedPool]:
        return [share.holder for share in self._shares]

    def totals(self) -> Totals:
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        floor = min(self._floor, self.limit + 1)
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
                    self._count(share, -1)
                    share.refused_until = monotonic() + REFUSAL_STANDS * short

    def involved(self, asked: bool) -> list[Share] | None:
        """Those to ask for their demands, if any. Of a long line, only the front can be next."""
        if not (asked or self._watching or self._asking):
            return None
        front = islice(self._asking, 2 * self.limit)
        return list({*self._holding, *(self._floored if self._floors_fit else ()), *front})

    def total(self, shares: list[Share], demands: list[Demand]) -> tuple[Demand, int]:
        """Complete the pools' demands. Gives the process's, and how many places are closing."""
        for i, (share, demand) in enumerate(zip(shares, demands, strict=True)):
            if demand.need <= demand.kept:
                self._asking.pop(share, None)
            elif share in self._shares:
                self._asking[share] = None
            floor = share.floor * self._floors_fit
            kept, need = max(demand.kept, floor), max(demand.need, floor)
            demands[i] = demand._replace(kept=kept, need=need, since=share.since, floor=floor)
        above = [demand for demand in demands if demand.kept > demand.floor]
        behind = len(self._asking) - sum(share in self._asking for share in shares)
        total = Demand(
            kept=sum(demand.kept for demand in demands),
            need=sum(demand.need for demand in demands) + behind,
            waiting=sum(demand.waiting for demand in demands) + behind,
            stuck=bool(above) and all(demand.stuck for demand in above),
            resting=bool(above)
            and all(demand.resting for demand in above)
            and not any(demand.waiting for demand in demands),
            floor=self._floor * self._floors_fit,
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
        self._watching = bool(self._asking or (order and self._charged))
        self._ceiling = order.ceiling if order and self._watching else None
        allowed = order.target if order else self.limit
        length = turn(
            allowed, sum(c.starves for c in demands) + max(len(self._asking) - len(demands), 0)
        )
        targets, to_tell = allocate(allowed, demands, monotonic() - length), []
        for share, demand, target in zip(shares, demands, targets, strict=True):
            rationed = self._ceiling is not None and (demand.kept or target)
            before, share.target = share.target, target if rationed else inf
            if share.target > share.held:
                share.refused_until = 0.0
            if share.target != before or share.target != share.held:
                to_tell.append(share)
            counts = share in self._shares and (share.held or share.target < inf)
            (self._holding.add if counts else self._holding.discard)(share)
        return to_tell, self._watching
