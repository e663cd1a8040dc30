"""Connections are retired under load and in bulk, but never in use and never past a limit."""

import asyncio
import threading
import time

import pytest

from shardpool import Reservoir
from shardpool._engine import advance_clock
from tests.core.faults.checks import assert_full_capacity, cap, cappable, movable, on_loops, results
from tests.support.backend import CHECKS, Backend, Gate
from tests.support.scripts import play, visit
from tests.support.threads import eventually


class Delay(Gate):
    def block(self):
        time.sleep(0.002)

    async def wait(self):
        await asyncio.sleep(0.002)


class SlowBackend(Backend):
    """Takes a while over every dial and close."""

    def begin(self, hook, conn, here):
        plan = super().begin(hook, conn, here)
        return Delay() if hook in ("connect", "disconnect") else plan


def visit_while_invalidating(rig, actors, visits):
    """Each actor makes `visits` visits, and goes on until an invalidation has taken effect."""
    took_effect = threading.Event()
    retired = [0]  # the number of the newest connection known to be invalidated; we write it

    async def caller():
        made = 0
        while made < visits or not took_effect.is_set():
            made += 1
            newest_retired = retired[0]
            conn = await visit(rig.pool, rig.backend, 0.001)
            assert conn.number > newest_retired

    callers = [play(actor, caller) for actor in actors]
    seen = 0
    while not all(caller.done() for caller in callers):
        time.sleep(0.002)
        metrics = rig.pool.metrics()
        if metrics.invalidated:
            took_effect.set()
        if metrics.acquires > seen:  # or no dial need ever be in time
            seen, opened = metrics.acquires, len(rig.backend.conns)
            rig.pool.invalidate()
            retired[0] = opened
    results(callers)
    assert rig.pool.metrics().invalidated


def check_nothing_closes_in_use(rig, **options):
    rig.backend = SlowBackend()
    tiny = {"max_lifetime": 0.1, "idle_timeout": 0.05, "reap_interval": 0.002}
    actors = rig.start(6, hooks=CHECKS, min_idle=1, **tiny, **cap(rig, 4), **options)
    visit_while_invalidating(rig, actors, 20)
    rig.check()
    for actor in actors:
        actor.end()
    last = rig.actor()
    for lease in [last.acquire() for _ in range(4)]:
        last.release(lease)


def test_nothing_is_closed_while_leased_nor_handed_out_once_invalidated(rig):
    check_nothing_closes_in_use(rig)


@movable
def test_nothing_that_passes_through_a_reservoir_is_closed_while_leased(rig):
    check_nothing_closes_in_use(rig, reservoir=Reservoir(2))


@cappable
def test_a_storm_of_slow_dials_and_closes_keeps_to_both_limits(rig):
    rig.backend = SlowBackend()
    actors = rig.start(64, max_total=8, max_connecting=3)

    visit_while_invalidating(rig, actors, 3)

    assert_full_capacity(rig, actors[0])
    assert rig.backend.peak_open == 8
    assert rig.backend.peak_dials <= 3


def test_connections_that_were_opened_together_do_not_end_together(rig):
    a = rig.start(max_size=100, max_lifetime=100_000, idle_timeout=None)
    batch = set(a.use(100))

    def survivors_after(seconds):
        advance_clock(seconds)
        return len(batch.intersection(a.use(100)))

    assert survivors_after(94_000) == 100
    assert 15 <= survivors_after(3_500) <= 85  # half-way through the last 5%; 7 deviations wide
    assert survivors_after(2_500) == 0
    eventually(lambda: all(conn.closed for conn in batch))


@on_loops
@pytest.mark.parametrize("hooks", [(), CHECKS], ids=["plain", "checked"])
def test_a_hundred_loops_on_one_thread_touch_only_their_own_and_lose_no_place(rig, hooks):
    async def use_both_places():
        async with rig.pool.acquire():
            await visit(rig.pool, rig.backend)

    a = rig.start(hooks=hooks, max_total=2)
    for _ in range(100):
        asyncio.run(use_both_places())
    rig.expect(created=2 if rig.kind == "loops" else 200)
    assert_full_capacity(rig, a)
