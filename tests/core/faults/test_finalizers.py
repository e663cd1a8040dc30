"""A finalizer may end a lease at any step of any other call on the same pool."""

from contextlib import suppress

import pytest

from shardpool import PoolTimeout, Reservoir
from tests.core.faults.checks import assert_full_capacity, cap
from tests.support.backend import CHECKS
from tests.support.scripts import done, play
from tests.support.threads import PATIENCE, at_each_step, eventually


class Releaser:
    def __init__(self, lease):
        self.lease = lease

    def __del__(self):
        self.lease.release()


class Suspension:
    def __await__(self):
        yield


def abandoned_block(lease):
    """A coroutine that is suspended in the lease's block. Finalizing it leaves the block."""

    async def stay():
        async with lease:
            await Suspension()

    coroutine = stay()
    coroutine.send(None)
    return coroutine


class Trial:
    """Each script gets a pool with two places, and `garbage` that holds one of them."""

    def __init__(self, rig, wrap, **options):
        self.rig, self.wrap, self.garbage = rig, wrap, []
        self.actor = rig.start(hooks=CHECKS, **cap(rig, 2), **options)
        self.pool = rig.pool

    async def hit(self, step):
        await done((await done(self.pool.acquire())).release())
        with step:
            await done((await done(self.pool.acquire())).release())
            self.pool.metrics()  # a native hit has no steps

    async def dial(self, step):
        await done((await done(self.pool.acquire())).discard())
        with step:
            lease = await done(self.pool.acquire())
        await done(lease.release())

    async def discard(self, step):
        lease = await done(self.pool.acquire())
        with step:
            await done(lease.discard())

    async def refusal(self, step):
        lease = await done(self.pool.acquire())
        with suppress(PoolTimeout):
            with step:
                extra = await done(self.pool.acquire(0))
            await done(extra.release())
        await done(lease.release())

    def run(self, script):
        async def attempt(step):
            self.garbage.append(self.wrap(await done(self.pool.acquire())))
            await getattr(self, script)(step)
            self.garbage.clear()
            for lease in [await done(self.pool.acquire()) for _ in range(2)]:
                await done(lease.release())

        steps = 0
        for step in at_each_step(self.garbage.clear):
            play(self.actor, attempt, step).result(PATIENCE)
            steps += 1
        assert steps > 1
        assert_full_capacity(self.rig, self.actor)
        return steps


each_call = pytest.mark.parametrize("script", ["hit", "dial", "discard", "refusal"])


@each_call
@pytest.mark.kinds("threads", "bound-threads")
def test_a_destructor_may_release(rig, script):
    Trial(rig, Releaser).run(script)
    rig.expect(leaked=0, poisoned=0)


@pytest.mark.kinds("threads", "hooked-threads")
def test_a_destructor_may_release_into_a_reservoir_that_is_in_use(rig):
    Trial(rig, Releaser, reservoir=Reservoir(2)).run("hit")
    rig.expect(created=2, parked=2)


@each_call
@pytest.mark.kinds("loops")
def test_a_coroutine_may_be_finalized_inside_its_block(rig, script):
    steps = Trial(rig, abandoned_block).run(script)
    rig.expect(leaked=0, poisoned=steps)


@pytest.mark.kinds("threads", "loops")
def test_a_lease_may_be_collected(rig):
    steps = Trial(rig, lambda lease: lease).run("refusal")
    rig.expect(leaked=steps)


@pytest.mark.kinds("threads", "loops")
def test_a_lease_that_ends_in_the_middle_of_a_hand_off_serves_the_next_waiter(rig):
    async def hand_off(lease, step):
        with step:
            await done(lease.release())
        garbage.clear()

    async def take_both():
        wrap = abandoned_block if rig.awaiting else Releaser
        garbage.append(wrap(await done(rig.pool.acquire())))
        return await done(rig.pool.acquire())

    garbage = []
    a, *others = rig.start(3, max_total=2)
    for step in at_each_step(garbage.clear):
        lease = play(a, take_both).result(PATIENCE)
        waiting = [rig.queue(actor, None) for actor in others]
        play(a, hand_off, lease, step).result(PATIENCE)
        leases = [each.result(PATIENCE) for each in waiting]
        for actor, lease in zip(others, leases, strict=True):
            actor.release(lease)
        eventually(rig.at_rest)
    assert_full_capacity(rig, a)
