"""Seeded choices of manager and options, so that each run tries another kind of pool."""

from shardpool import Reservoir

from ..harness.backend import CHECKS, MOVES
from ..harness.modes import Sync


def any_shape(run, mode, *, checks=None):
    """`Harness` arguments: with or without checks, moves and a reservoir."""
    random = run.random
    if checks is None:
        checks = random.random() < 0.5
    moves = random.random() < (0.3 if mode is Sync else 0.6)
    parks = (moves or mode is Sync) and random.random() < 0.5
    lazy = random.random() < 0.3
    return {
        "hooks": CHECKS * checks + MOVES * moves,
        "reservoir": Reservoir(random.choice((1, 2, 5)), lazy=lazy) if parks else None,
    }


def tight_cap(run):
    """A `max_total` that the callers must share."""
    return run.random.randint(1, max(1, run.threads // 2))
