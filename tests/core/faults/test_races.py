"""A close or a release that races with others takes effect once, and leaves nothing open."""

import threading
from contextlib import suppress

import pytest

from shardpool import PoolClosed
from shardpool._core import lock
from tests.core.faults.checks import assert_full_capacity, cappable, movable, results
from tests.support.rig import Rig
from tests.support.scripts import done, play, visit
from tests.support.threads import PATIENCE, at_each_step, eventually


@cappable
def test_close_fails_all_who_wait_at_once_and_closes_what_arrives_late(rig):
    holder, dialler, waiter, closer = rig.start(4, max_total=2)
    lease = holder.acquire()
    dial = rig.backend.hang("connect")
    dialling = dialler.start_acquire(None)
    dial.reached()
    waiting = rig.queue(waiter, None)

    assert not closer.do(rig.pool.close)

    for call in (dialling, waiting, rig.actor().start_acquire(None)):
        with pytest.raises(PoolClosed):
            call.result(PATIENCE)
    assert rig.backend.open == [lease.conn]
    dial.open()
    rig.expect(created=2, closed=1)
    assert rig.backend.open == [lease.conn]
    holder.release(lease)
    assert closer.do(rig.pool.close, PATIENCE)
    assert not rig.backend.open


@pytest.mark.kinds("threads", "bound-threads", "loops")
def test_a_close_at_any_step_of_a_threads_first_visit_leaves_nothing_open(rig):
    def close_from_elsewhere():
        if threading.get_ident() not in lock.locking():  # there, the close could only wait
            closing = closer.start(trial.pool.close, 0)
            eventually(lambda: trial.pool.closed or closing.done())

    async def first_visit(step):
        with suppress(PoolClosed), step:
            await visit(trial.pool, trial.backend, timeout=None)
        refused.append(not trial.pool.metrics().acquires)
        return await done(trial.pool.close(PATIENCE / 2))

    newcomer, closer = rig.start(2)
    refused = []
    for step in at_each_step(close_from_elsewhere):
        trial = Rig(rig.kind)
        trial.start(0)
        assert play(newcomer, first_visit, step).result(PATIENCE)
        assert not trial.backend.open
        eventually(trial.at_rest)
        trial.check()
    assert set(refused) == {True, False}


@movable
def test_two_releases_that_race_after_the_acquirer_has_ended_make_one_return(rig):
    async def release(lease):
        together.wait(PATIENCE)
        await done(lease.release())

    together = threading.Barrier(2)
    b, c = rig.start(2, max_total=1)
    for _ in range(30):
        a = rig.actor()
        lease = a.acquire()
        a.end()
        lease.conn.holder = None
        results([play(b, release, lease), play(c, release, lease)])
        if rig.awaiting:  # nothing may touch what belongs to a closed loop, so it is dropped
            rig.backend.conns[-1].closed = True
        rig.expect(live=not rig.awaiting, idle=not rig.awaiting)
        assert rig.at_rest()
    assert_full_capacity(rig, b)
