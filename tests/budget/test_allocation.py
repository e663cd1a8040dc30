"""The rule by which places move."""

import random

import pytest

from shardpool._budget.allocation import allocate
from shardpool._core.share import Claim

NOW, TURNS_BEGAN, LONG_AGO = 100.0, 99.0, 0.0


@pytest.mark.parametrize(
    ("limit", "claims", "targets"),
    [
        (8, [Claim(8, 20), Claim(0, 20)], [4, 4]),
        (8, [Claim(8, 20), Claim(0, 1)], [7, 1]),
        (8, [Claim(4, 0), Claim(4, 20)], [0, 8]),
        (7, [Claim(3, 9), Claim(4, 9)], [3, 4]),
        (6, [Claim(4, 9), Claim(2, 0), Claim(0, 2)], [4, 0, 2]),
        (6, [Claim(4, 4, stuck=True), Claim(2, 9), Claim(0, 9)], [2, 1, 1]),
        (2, [Claim(4, 9), Claim(2, 9)], [1, 1]),
        (1, [Claim(1, 9, since=NOW), Claim(0, 9)], [1, 0]),
        (1, [Claim(1, 9, since=LONG_AGO), Claim(0, 9, since=2), Claim(0, 9, since=1)], [0, 0, 1]),
        (1, [Claim(1, 1, resting=True, since=NOW), Claim(0, 1)], [0, 1]),
        (4, [Claim(2, 0, floor=2), Claim(2, 9)], [2, 2]),
        (4, [Claim(0, 0, floor=3), Claim(4, 9, since=NOW)], [3, 1]),
        (8, [Claim(4, 9, floor=4), Claim(4, 9)], [6, 2]),
    ],
)
def test_cases(limit, claims, targets):
    assert allocate(limit, claims, TURNS_BEGAN) == targets


def test_one_that_is_stuck_still_owes_its_part():
    assert allocate(4, [Claim(4, 4, stuck=True), Claim(0, 9)], TURNS_BEGAN) == [2, 0]


def test_each_that_is_stuck_owes_the_next_connection_to_come_back():
    stuck = Claim(2, 2, stuck=True)
    assert allocate(4, [stuck, stuck, Claim(0, 1)], TURNS_BEGAN) == [1, 1, 0]


@pytest.mark.parametrize("seed", range(50))
def test_it_keeps_the_limit_is_fair_and_then_moves_nothing(seed):
    pick = random.Random(seed).randint
    claims = [Claim(pick(0, 6), pick(0, 9), since=NOW) for _ in range(pick(1, 7))]
    limit = max(sum(claim.kept for claim in claims) + pick(0, 3), 1)

    targets = allocate(limit, claims, TURNS_BEGAN)

    assert sum(targets) <= limit
    pairs = list(zip(targets, claims, strict=True))
    if short := [target for target, claim in pairs if target < claim.need]:
        assert sum(targets) == limit
        assert all(target <= min(claim.need, min(short) + 1) for target, claim in pairs)
    assert allocate(limit, [claim._replace(kept=t) for t, claim in pairs], TURNS_BEGAN) == targets
