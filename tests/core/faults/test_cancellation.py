"""A cancellation that meets a hand-off, or another cancellation, propagates and costs no place."""

import asyncio

import pytest

from tests.core.faults.checks import assert_full_capacity, on_loops
from tests.support.backend import CHECKS
from tests.support.scripts import visit
from tests.support.threads import PATIENCE, eventually

pytestmark = on_loops
once_and_twice = pytest.mark.parametrize("cancels", [1, 2])
with_and_without_hooks = pytest.mark.parametrize("hooks", [(), CHECKS], ids=["plain", "checked"])


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0)


async def queued(pool):
    """A task that waits for a connection, and then stays in its block."""

    async def stay():
        async with pool.acquire(None):
            await asyncio.Future()

    waiting = pool.metrics().waiting
    task = asyncio.create_task(stay())
    await until(lambda: pool.metrics().waiting > waiting)
    return task


async def cancel(task, times, apart=1):
    for _ in range(times):
        task.cancel()
        await turns(apart)
    await asyncio.wait([task])
    assert task.cancelled()


@once_and_twice
@with_and_without_hooks
@pytest.mark.parametrize("end", ["release", "discard"])
def test_a_waiter_cancelled_around_the_hand_off_passes_it_on(rig, end, hooks, cancels):
    async def race(delay):
        lease = await rig.pool.acquire()
        first, second = await queued(rig.pool), asyncio.create_task(visit(rig.pool, rig.backend))
        await until(lambda: rig.pool.metrics().waiting == 2)
        ending = asyncio.create_task(getattr(lease, end)())
        await turns(delay)  # 0 is just before the hand-off, and 1 is on its tick
        await cancel(first, cancels)
        await asyncio.gather(ending, second)

    a = rig.start(hooks=hooks, max_total=1)
    for delay in range(10):
        a.do(race, delay)
    assert_full_capacity(rig, a)


@once_and_twice
@with_and_without_hooks
def test_a_waiter_cancelled_as_another_loop_serves_it_passes_the_grant_on(rig, hooks, cancels):
    async def race(lease, delay):
        task = await queued(rig.pool)
        second = rig.queue(c, None)
        a.release(lease)  # blocks this loop, so the task has yet to hear of it
        await turns(delay)
        await cancel(task, cancels)
        return second

    a, b, c = rig.start(3, hooks=hooks, max_total=1)
    for delay in range(5):
        c.release(b.do(race, a.acquire(), delay).result(PATIENCE))
    assert_full_capacity(rig, b)


@pytest.mark.parametrize("hook", ["connect", *CHECKS])
def test_a_second_cancellation_does_not_cut_the_clean_up_short(rig, hook):
    async def race(apart):
        if hook == "connect":
            await (await rig.pool.acquire()).discard()
        else:
            await visit(rig.pool, rig.backend)
        stuck = rig.backend.hang(hook)
        rig.backend.hang("disconnect")
        task = asyncio.create_task(visit(rig.pool, rig.backend))
        await until(lambda: stuck.arrivals)
        await cancel(task, 2, apart)

    a = rig.start(hooks=CHECKS, max_total=1)
    for apart in range(4):
        a.do(race, apart)
        rig.backend.heal()
        eventually(rig.at_rest)
        assert all(conn.closed for conn in rig.backend.conns) == (hook != "connect")
        assert_full_capacity(rig, a)
