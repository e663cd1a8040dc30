"""The rule by which places move."""

import random

import pytest

from shardpool._budget.allocation import allocate
from shardpool._core.share import Demand

NOW, TURNS_BEGAN, LONG_AGO = 100.0, 99.0, 0.0


@pytest.mark.parametrize(
    ("limit", "demands", "targets"),
    [
        (8, [Demand(8, 20), Demand(0, 20)], [4, 4]),
        (8, [Demand(8, 20), Demand(0, 1)], [7, 1]),
        (8, [Demand(4, 0), Demand(4, 20)], [0, 8]),
        (7, [Demand(3, 9), Demand(4, 9)], [3, 4]),
        (6, [Demand(4, 9), Demand(2, 0), Demand(0, 2)], [4, 0, 2]),
        (6, [Demand(4, 4, stuck=True), Demand(2, 9), Demand(0, 9)], [2, 1, 1]),
        (2, [Demand(4, 9), Demand(2, 9)], [1, 1]),
        (1, [Demand(1, 9, since=NOW), Demand(0, 9)], [1, 0]),
        (
            1,
            [Demand(1, 9, since=LONG_AGO), Demand(0, 9, since=2), Demand(0, 9, since=1)],
            [0, 0, 1],
        ),
        (1, [Demand(1, 1, resting=True, since=NOW), Demand(0, 1)], [0, 1]),
        (4, [Demand(2, 0, floor=2), Demand(2, 9)], [2, 2]),
        (4, [Demand(0, 0, floor=3), Demand(4, 9, since=NOW)], [3, 1]),
        (8, [Demand(4, 9, floor=4), Demand(4, 9)], [6, 2]),
    ],
)
def test_cases(limit, demands, targets):
    assert allocate(limit, demands, TURNS_BEGAN) == targets


def test_one_that_is_stuck_still_owes_its_part():
    assert allocate(4, [Demand(4, 4, stuck=True), Demand(0, 9)], TURNS_BEGAN) == [2, 0]


def test_each_that_is_stuck_owes_the_next_connection_to_come_back():
    stuck = Demand(2, 2, stuck=True)
    assert allocate(4, [stuck, stuck, Demand(0, 1)], TURNS_BEGAN) == [1, 1, 0]


@pytest.mark.parametrize("seed", range(50))
def test_it_keeps_the_limit_is_fair_and_then_moves_nothing(seed):
    pick = random.Random(seed).randint
    demands = [Demand(pick(0, 6), pick(0, 9), since=NOW) for _ in range(pick(1, 7))]
    limit = max(sum(demand.kept for demand in demands) + pick(0, 3), 1)

    targets = allocate(limit, demands, TURNS_BEGAN)

    assert sum(targets) <= limit
    pairs = list(zip(targets, demands, strict=True))
    if short := [target for target, demand in pairs if target < demand.need]:
        assert sum(targets) == limit
        assert all(target <= min(demand.need, min(short) + 1) for target, demand in pairs)
    assert allocate(limit, [demand._replace(kept=t) for t, demand in pairs], TURNS_BEGAN) == targets
