"""What the records say, and what each process should therefore do.

While places are short, one process reads all the records and writes a plan. Each of the others
writes only its own record and reads only its own order, so the work grows as the processes do.
"""

from time import monotonic

from .._core.share import Demand
from .._runtime import addresses
from .._runtime.peers import is_running
from .allocation import SHORTEST_TURN, allocate, is_plenty, turn
from .file import BudgetFile, Order, Record
from .location import wake_name

DYING, DEAD = 0.75, 0.025
"""Seconds for which places stay unused after their locks have gone with a process: while it may
still have sockets open, and once it has none, for the server to notice."""


def is_alive(file: BudgetFile, key: bytes, slot: int, record: Record) -> bool:
    """By its lock; or, since that can be lost, by its address, which a child may have kept."""
    return file.is_locked(slot) or (
        addresses.is_bound(wake_name(key, record.address or slot)) and is_running(record.pid)
    )


def _may_have_sessions(pid: int, dead_for: float) -> bool:
    return dead_for < DEAD or (dead_for < DYING and is_running(pid))


class Planner:
    """One process's view of all. Used on the budget's thread alone."""

    def __init__(self) -> None:
        self.records: dict[int, Record] = {}  # of those that hold places or wait, as last read
        self.time = 0.0  # of that reading
        self.limit = 0  # the lowest
        self.floors_fit = True
        self.free = 0
        self.turn = 0.0
        self._watching: set[int] = set()
        self._deaths: dict[Record, float] = {}  # when each was first seen
        self._orders: dict[int, Order] = {}
        self._began: float | None = None  # to plan

    @property
    def watchers(self) -> int:
        return len(self._watching)

    @property
    def dials(self) -> int:
        return sum(record.dials for record in self.records.values())

    def wanted(self, but_for: int | None = None) -> int:
        records = (self.records[slot] for slot in self._watching if slot != but_for)
        return sum(each.need - each.kept for each in records if each.need > each.kept)

    def read(self, file: BudgetFile, key: bytes, own_slot: int, own: Record) -> None:
        moment = self.time = monotonic()
        self.records, self._watching, self.limit = {}, set(), own.limit
        deaths = {}
        for slot, record in (file.records() | {own_slot: own}).items():
            watching = record.is_watching(moment)
            matters = record.held or record.floor or record.limit < self.limit
            in_doubt = matters or slot in self._orders or record in self._deaths
            if in_doubt and not is_alive(file, key, slot, record):
                died = deaths[record] = self._deaths.get(record, moment)
                if record.held and _may_have_sessions(record.pid, moment - died):
                    self.records[slot] = record._replace(heartbeat=0.0, floor=0, dials=0)
            elif matters or watching:
                self.records[slot], self.limit = record, min(self.limit, record.limit)
                if watching:
                    self._watching.add(slot)
        self._deaths = deaths
        self.free = self.limit - sum(record.held for record in self.records.values())
        self.floors_fit = sum(record.floor for record in self.records.values()) <= self.limit

    def is_plenty(self) -> bool:
        closing = sum(record.held - record.kept for record in self.records.values())
        wanted = self.wanted()
        return is_plenty(self.free + (0 if wanted else closing), wanted)

    def plan(self, *, may_take: bool) -> tuple[dict[int, Order], list[int]]:
        """The orders by slot, and the slots to wake. One with no order is to stay as it is."""
        demands = {slot: self._demand(slot, record) for slot, record in self.records.items()}
        self.turn = turn(self.limit, sum(demand.starves for demand in demands.values()))
        targets = allocate(self.limit, [*demands.values()], self.time - self.turn)
        asleep = [slot for slot, r in self.records.items() if r.held and slot not in self._watching]
        self._began = self._began or self.time
        # Those about to be woken may have places that they do not need.
        too_soon = bool(asleep) and self.time - self._began < SHORTEST_TURN
        orders, free = {}, max(self.free, 0) * may_take
        moves = [
            (demand.kept - demand.floor, demand.since, slot, target)
            for (slot, demand), target in zip(demands.items(), targets, strict=True)
            if target != demand.kept
        ]
        for *_, slot, target in sorted(moves):  # the poorest first
            demand = demands[slot]
            held = self.records[slot].held
            free -= (more := min(max(target - held, 0), free))
            least = min(demand.kept, demand.need) if too_soon else 0
            orders[slot] = Order(max(target, least), held + more)
        news = [slot for slot, order in orders.items() if order != self._orders.get(slot)]
        self._orders = orders
        return orders, asleep + news

    def stop(self) -> list[int]:
        """Gives the slots of those that wait, if this process had been planning."""
        was_planning, self._began, self._orders = self._began, None, {}
        waiting = [slot for slot in self._watching if (r := self.records[slot]).need > r.kept]
        return waiting if was_planning else []

    def _demand(self, slot: int, r: Record) -> Demand:
        if slot not in self._watching:  # nothing can be expected of it
            return Demand(r.held, r.held, floor=r.held)
        floor = r.floor * self.floors_fit
        return Demand(r.kept, r.need, r.waiting, r.stuck, r.resting, r.since, floor)
