"""A saturated pool's joins and hand-offs, against all that can disturb them."""

from contextlib import suppress

import pytest

from shardpool import PoolTimeout

from .roles import newcomer
from .world import World

pytestmark = [pytest.mark.interleaving, pytest.mark.timeout(0)]


@pytest.fixture
def race(explore):
    """Explore a scenario that starts with one holder, and one waiter who joined by itself."""

    def race(preemptions, end, wait, third=None, **options):
        def scenario(scheduler):
            world, leases = World(scheduler, max_total=1, **options), []
            queue = world.pool._runner.state.queue
            world.thread(lambda: leases.append(world.acquire()), "opener")

            @world.thread
            def holder():
                scheduler.step(lambda: leases)
                lease = world.acquire()
                world.start()
                end(world, lease)

            @world.thread
            def waiter():
                scheduler.step(lambda: queue.saturated)
                wait(world)

            @world.thread
            def starter():
                scheduler.step(lambda: queue.joined)
                world.release(leases.pop())
                assert queue.saturated

            if third:
                newcomer(world, lambda: third(world))

        explore(scenario, preemptions=preemptions)

    return race


def use_briefly(world):
    with suppress(PoolTimeout):
        world.use(1)


def test_a_holder_who_comes_again_goes_behind_the_waiter(race):
    def release_and_come_again(world, lease):
        world.release(lease)
        again = world.acquire()
        assert world.acquires == 4, "the waiter was overtaken"
        world.release(again)

    race(2, release_and_come_again, World.use)


@pytest.mark.parametrize("end", [World.release, World.discard])
def test_a_newcomer_is_served_however_the_lease_ends(race, end):
    race(1, end, World.use, World.use)


@pytest.mark.parametrize("wait", [use_briefly, World.use_unless_interrupted])
def test_a_waiter_who_leaves_during_a_hand_over_loses_nothing(race, wait):
    race(2, World.release, wait)


def test_a_close_refuses_or_serves_the_waiter(race):
    race(1, World.release, World.use_unless_closed, World.close)


def test_a_caller_who_joins_as_the_pool_closes_is_refused(race):
    def close_and_release(world, lease):
        world.close()
        world.release(lease)

    race(1, close_and_release, World.use_unless_closed, World.use_unless_closed)


@pytest.mark.parametrize(
    "third", [World.invalidate, World.reap, lambda world: world.pool.metrics()]
)
def test_another_transition_does_not_disturb_a_hand_over(race, third):
    race(1, World.release, World.use, third, min_idle=1, max_size=1)
