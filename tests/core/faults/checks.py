"""What must still be true after a fault."""

from concurrent.futures import wait

import pytest

from shardpool import PoolTimeout
from shardpool._engine import advance_clock
from tests.support.rig import CAPPABLE, MOVABLE
from tests.support.threads import PATIENCE, eventually

cappable = pytest.mark.kinds(*CAPPABLE)
movable = pytest.mark.kinds(*MOVABLE)
on_loops = pytest.mark.kinds("loops", "bound-loops")

OFTEN = 0.005
"""A `reap_interval`."""


def cap(rig, places):
    """The option that limits a pool, or each thread of one that can have no `max_total`."""
    return {"max_total" if rig.kind in CAPPABLE else "max_size": places}


def results(futures):
    assert not wait(futures, 4 * PATIENCE).not_done
    return [future.result() for future in futures]


def assert_full_capacity(rig, actor):
    """Every place can be used, and no more; and the pool's books agree with the backend's."""
    config = rig.pool.config
    leases = [actor.acquire() for _ in range(config.max_total or config.max_size)]
    with pytest.raises(PoolTimeout, match="reached"):
        actor.acquire(0)
    for lease in leases:
        actor.release(lease)
    eventually(rig.at_rest)
    rig.check()


def assert_reaper_lives(rig, actor):
    """An idle connection is closed once it expires, though nobody tries to take it."""
    if rig.kind == "bound-threads":  # reaped at a touch, which must not come upon it by itself
        conn, newer = actor.use(2)
        advance_clock(rig.pool.config.idle_timeout * 0.6)
        actor.use()
        advance_clock(rig.pool.config.idle_timeout * 0.6)
        eventually(lambda: actor.use() == [newer] and conn.closed)
    else:
        [conn] = actor.use()
        advance_clock(rig.pool.config.idle_timeout + 1)
        eventually(lambda: conn.closed)
