"""Seeded choices of manager and options, so that each run tries another kind of pool."""

from shardpool import Reservoir

from ..backend import CHECKS, MOVES
from ..sides import Sync


def any_shape(trial, side, *, checks=None):
    """`Rig` arguments: with or without checks, moves and a reservoir."""
    random = trial.random
    if checks is None:
        checks = random.random() < 0.5
    moves = random.random() < (0.3 if side is Sync else 0.6)
    parks = (moves or side is Sync) and random.random() < 0.5
    return {
        "hooks": CHECKS * checks + MOVES * moves,
        "reservoir": Reservoir(random.choice((1, 2, 5))) if parks else None,
    }


def tight_cap(trial):
    """A `max_total` that the callers must share."""
    return trial.random.randint(1, max(1, trial.threads // 2))
