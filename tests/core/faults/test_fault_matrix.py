"""Every mix of ok, fail, slow and hang over six manager calls, cancelled at each await."""

import asyncio
import itertools
import logging
from collections.abc import Coroutine

import pytest

from shardpool import AsyncPool, Reservoir
from tests.support.backend import CHECKS, MOVES, Backend, Fault, Gate, make_manager

HOOKS = ["connect", "attach", "recycle", "commit", "reset", "disconnect"]
MODES = ["ok", "fail", "slow", "hang"]
CAP = 2
TURNS = 12  # of the loop, after which a task that has not moved is stuck


class Slow(Gate):
    async def wait(self):
        await asyncio.sleep(0)


class Hang(Gate):
    def __init__(self, healed):
        self.healed = healed

    async def wait(self):
        await self.healed.wait()


class Watched(Coroutine):
    """Counts a coroutine's awaits, and cancels its task at one of them."""

    def __init__(self, coroutine, cancel_at):
        self.coroutine, self.cancel_at, self.awaits = coroutine, cancel_at, 0

    def send(self, value):
        suspension = self.coroutine.send(value)
        self.awaits += 1
        if self.awaits == self.cancel_at:
            asyncio.current_task().cancel()
        return suspension

    def throw(self, *error):
        return self.coroutine.throw(*error)

    def __await__(self):
        raise NotImplementedError


async def request(pool, backend):
    async with pool.acquire(None) as conn:
        backend.hold(conn, "request")
        try:
            await asyncio.sleep(0)
        finally:
            conn.holder = None


async def play(mix, cancel_at):
    """Run one request. Gives how often it awaited, and the hooks that were reached."""
    backend, healed = Backend(), asyncio.Event()
    manager = make_manager(backend, awaiting=True, hooks=CHECKS + MOVES)
    pool = AsyncPool(manager, max_total=CAP, reservoir=Reservoir(CAP))
    await (await pool.acquire()).release()
    backend.calls.clear()
    for hook, mode in mix.items():
        plan = {"ok": None, "fail": Fault(), "slow": Slow(), "hang": Hang(healed)}[mode]
        backend.plan(hook, [plan] * 4)

    task = asyncio.create_task(watched := Watched(request(pool, backend), cancel_at))
    for _ in range(10 * TURNS):
        await asyncio.sleep(0)
        if task.done():
            break
    stuck = not task.done()
    assert not stuck or "hang" in mix.values()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() == (stuck or 0 < cancel_at <= watched.awaits)
    assert task.cancelled() or isinstance(task.exception(), Fault | None)
    for _ in range(TURNS):
        await asyncio.sleep(0)
    reached = set(backend.calls)

    backend.heal()
    healed.set()
    leases = [await pool.acquire(5) for _ in range(CAP)]
    for lease in leases:
        await lease.release()
    metrics = pool.metrics()
    assert (metrics.parked, metrics.live, metrics.waiting) == (CAP, 0, 0)
    assert metrics.created - metrics.closed == CAP == len(backend.open) == backend.peak_open
    assert await pool.close(5)
    assert not backend.open + backend.violations
    return watched.awaits, reached


@pytest.mark.long
@pytest.mark.parametrize("connect", MODES)
def test_every_mix_with_cancellation_at_each_await(connect, caplog):
    """Mixes that differ only in a hook which is never reached are one run, so it is made once."""
    caplog.set_level(logging.ERROR, "shardpool")
    played = {}

    async def play_once(mix, cancel_at):
        for reached in {hooks for hooks, _, _ in played}:
            key = reached, tuple(mix[hook] for hook in reached), cancel_at
            if key in played:
                return played[key]
        try:
            awaits, reached = await play(mix, cancel_at)
        except BaseException as error:
            error.add_note(f"{mix}, cancelled at await {cancel_at}")
            raise
        reached = tuple(hook for hook in HOOKS if hook in reached)
        played[reached, tuple(mix[hook] for hook in reached), cancel_at] = awaits
        return awaits

    async def main():
        for modes in itertools.product([connect], *[MODES] * (len(HOOKS) - 1)):
            mix = dict(zip(HOOKS, modes, strict=True))
            for cancel_at in range(1, await play_once(mix, 0) + 1):
                await play_once(mix, cancel_at)

    asyncio.run(main())
    assert {hook for hooks, _, _ in played for hook in hooks} == set(HOOKS)
    assert not caplog.records
