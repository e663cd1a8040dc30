"""Who should hold how many places? One rule, for the processes of a host and the pools of each."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from .._core.share import Demand

SHORTEST_TURN, LONGEST_TURN = 0.02, 0.35
"""Seconds for which one may keep its only place while others have none."""

ROUND = 0.8
"""Seconds in which, as far as those bounds allow, everyone gets a turn."""


def turn(limit: int, starving: int) -> float:
    return min(max(ROUND * limit / max(starving, 1), SHORTEST_TURN), LONGEST_TURN)


def is_plenty(free: int, wanted: int) -> bool:
    """Whether there is nothing to decide, so that free places go to whoever comes first."""
    return free > wanted or free == wanted == 0


def allocate(limit: int, demands: Sequence[Demand], turns_began: float) -> list[int]:
    """Each demand's target, reached from what it has by as few moves as will make it fair.

    Floors are set aside, and only what is above them counts. The poorest is served first: from free
    places, then from those that nobody needs, then from whoever has two more, and last, if it has
    none, from whoever got its own before `turns_began`.
    """
    floors = [demand.floor for demand in demands]
    limit -= sum(floors)
    demands = [
        c._replace(kept=c.kept - c.floor, need=max(c.need - c.floor, 0)) if c.floor else c
        for c in demands
    ]
    targets = _move(limit, demands, turns_began, from_stuck=False)
    # Nobody counts on one that is stuck, but it owes what it would have given. And as nobody knows
    # which of them will be the first to have a connection back, each owes one to whoever is left.
    if stuck := [i for i, demand in enumerate(demands) if demand.stuck and demand.kept > 0]:
        left = [target for target, c in zip(targets, demands, strict=True) if target < c.need]
        poorest = -1 if sum(targets) > limit else min(left, default=None)
        otherwise = _move(limit, demands, turns_began, from_stuck=True)
        for i in stuck:
            owes = poorest is not None and _gives(demands[i], targets[i], poorest, turns_began)
            targets[i] = min(targets[i] - owes, otherwise[i])
    return [target + floor for target, floor in zip(targets, floors, strict=True)]


def _gives(donor: Demand, has: int, taker_has: int, turns_began: float) -> bool:
    has_had_turn = donor.resting or donor.since <= turns_began
    return has > donor.need or has >= taker_has + 2 or (has_had_turn and not taker_has)


def _move(
    limit: int, demands: Sequence[Demand], turns_began: float, *, from_stuck: bool
) -> list[int]:
    targets = [demand.kept for demand in demands]

    def as_donor(i: int) -> tuple[bool, int, bool, float, int]:
        return (
            targets[i] <= demands[i].need,
            -targets[i],
            not demands[i].resting,
            demands[i].since,
            i,
        )

    def take_from_a_donor(taker_has: int) -> bool:
        while donors:
            i = heappop(donors)[-1]
            if targets[i] <= demands[i].kept:  # else it has taken
                if not _gives(demands[i], targets[i], taker_has, turns_began):
                    return False
                targets[i] -= 1
                if targets[i]:
                    heappush(donors, as_donor(i))
                return True
        return False

    takers = [(c.kept, c.since, i) for i, c in enumerate(demands) if c.need > c.kept]
    donors = [
        as_donor(i) for i, c in enumerate(demands) if c.kept > 0 and (from_stuck or not c.stuck)
    ]
    heapify(takers)
    heapify(donors)
    free = limit - sum(targets)
    while free < 0 and take_from_a_donor(-1):  # the limit has been lowered
        free += 1
    while takers and free >= 0:
        has, since, i = heappop(takers)
        if targets[i] < demands[i].kept:  # it has given
            continue
        if free:
            free -= 1
        elif not take_from_a_donor(has):
            break
        targets[i] += 1
        if targets[i] < demands[i].need:
            heappush(takers, (targets[i], since, i))
    return targets
