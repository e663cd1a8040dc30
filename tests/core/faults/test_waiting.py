"""Nobody waits for what is free, and those who do wait are served in turn."""

import time
import weakref
from collections import deque

import pytest

from tests.core.faults.checks import OFTEN, assert_full_capacity, cappable, results
from tests.support.backend import CHECKS, Fault
from tests.support.scripts import done, play, visit
from tests.support.threads import PATIENCE, collected, eventually


@cappable
@pytest.mark.parametrize("min_idle", [0, 1, 2])
def test_idle_connections_are_not_stranded_and_refills_do_not_fight_over_them(rig, min_idle):
    a, b, c = rig.start(3, max_total=2, min_idle=min_idle, reap_interval=OFTEN)
    leases = a.acquire(), b.acquire()
    a.release(leases[0])
    b.release(leases[1])
    rig.expect(idle=2)
    dials = rig.pool.metrics().created  # 2, unless a refill took the place that `b` then needed

    c.release(c.acquire(None))

    dials += rig.kind == "bound-loops"  # there, only the place can move
    rig.expect(created=dials, idle=2)
    stolen = rig.pool.metrics().stolen
    time.sleep(10 * OFTEN)  # gives the three reapers their chance to do wrong
    rig.expect(created=dials, idle=2, stolen=stolen)
    assert_full_capacity(rig, c)


def free_the_place(rig, actor, leases, how):
    """End the only lease in `leases`, so that its connection can serve nobody else."""
    if how == "leak":
        lease = weakref.ref(leases[0])
        leases.pop().conn.holder = None
        eventually(lambda: collected(lease))
        return
    if how == "failed reset":
        rig.backend.fail("reset")
    elif how == "invalidate":
        rig.pool.invalidate()
    actor.start_end(leases.pop(), how if how in ("discard", "take") else "release").result(PATIENCE)


def check_wake_up(rig, holder, waiter, ender, how):
    leases = [holder.acquire()]
    old = leases[0].conn
    waiting = rig.queue(waiter, None)

    free_the_place(rig, ender, leases, how)

    lease = waiting.result(PATIENCE)
    assert lease.conn is not old
    assert old.closed == (how not in ("take", "leak"))
    waiter.release(lease)
    assert_full_capacity(rig, waiter)


each_way_to_free_a_place = pytest.mark.parametrize(
    "how", ["discard", "take", "failed reset", "max_uses", "invalidate", "leak"]
)


@cappable
@each_way_to_free_a_place
def test_whatever_frees_a_place_under_max_total_wakes_the_waiter(rig, how):
    a, b = rig.start(2, hooks=CHECKS, max_total=1, max_uses=1 if how == "max_uses" else None)
    check_wake_up(rig, holder=a, waiter=b, ender=a, how=how)


@each_way_to_free_a_place
def test_whatever_frees_a_place_under_max_size_wakes_the_waiter(rig, how):
    a, b = rig.start(2, hooks=CHECKS, max_size=1, max_uses=1 if how == "max_uses" else None)
    check_wake_up(rig, holder=a, waiter=a, ender=b, how=how)


@cappable
@pytest.mark.parametrize("limit", ["max_total", "max_connecting"])
def test_a_failed_dial_wakes_the_waiter(rig, limit):
    a, b = rig.start(2, max_size=1, **{limit: 1})
    dial = rig.backend.hang("connect")
    dialling = a.start_acquire()
    dial.reached()
    waiting = rig.queue(b, None)

    dial.open(error := Fault())

    assert dialling.exception(PATIENCE) is error
    b.release(waiting.result(PATIENCE))
    assert_full_capacity(rig, b)


@cappable
def test_a_caller_who_returns_and_asks_again_at_once_does_not_barge(rig):
    async def come_again(lease):
        lease.conn.holder = None
        await done(lease.release())
        lease = await done(rig.pool.acquire(None))
        rig.backend.hold(lease.conn, "a regular")
        return lease

    actors = rig.start(20, hooks=CHECKS, max_total=2)
    holders = deque((actor, actor.acquire()) for actor in actors[:2])
    line = deque((actor, rig.queue(actor, None)) for actor in actors[2:])
    for _ in range(60):
        actor, lease = holders.popleft()
        line.append((actor, play(actor, come_again, lease)))
        oldest, waiting = line.popleft()
        holders.append((oldest, waiting.result(PATIENCE)))
        rig.expect(waiting=18)
        assert not any(waiting.done() for _, waiting in line)

    for actor, lease in holders:
        actor.release(lease)
    for actor, waiting in line:
        actor.release(waiting.result(PATIENCE))
    assert_full_capacity(rig, actors[0])


@cappable
def test_a_spike_is_served_by_what_frees_first_and_leaves_no_glut(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.HUNG", 100)
    first = rig.start(max_size=50, max_total=50, max_connecting=1)
    first.use(5)
    callers = [first] * 50 if rig.kind == "bound-loops" else [rig.actor() for _ in range(50)]
    dial = rig.backend.hang("connect")  # slower than the whole spike, however slow the machine

    results([play(caller, visit, rig.pool, rig.backend, 0.002) for caller in callers])

    dial.open()
    rig.expect(created=6, idle=6)
    assert rig.backend.calls["connect"] == 6
    assert_full_capacity(rig, first)
