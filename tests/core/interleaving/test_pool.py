"""The protocol of return, steal, wait, give-up and close. `World` makes the checks.

No acquire has a timeout unless it says, so a lost wake-up leaves a thread waiting for ever.
"""

from contextlib import suppress
from math import inf

import pytest

from shardpool import PoolTimeout
from tests.support.backend import MOVES

from .explorer import DEEPER
from .roles import holder, newcomer, owner, waiter
from .scheduler import Stage
from .world import World

pytestmark = [
    pytest.mark.interleaving,
    pytest.mark.timeout(0),
]  # each run has a watchdog, and a deep search takes long

# For the large searches whose race is for a place, and not for an idle connection.
reservoir_only_if_deeper = pytest.mark.parametrize(
    "race", [None, 1] if DEEPER else [None], indirect=True
)


@pytest.fixture(params=[None, 1], ids=["plain", "reservoir"])
def race(request, explore):
    """A decorator that explores a scenario. The options are the pool's.

    A reservoir's steps multiply the schedules, so with one the bound starts at one preemption.
    """

    def race(preemptions, **options):
        def run(scenario):
            explore(
                lambda scheduler: scenario(World(scheduler, reservoir=request.param, **options)),
                preemptions=1 if request.param else preemptions,
            )

        return run

    return race


def test_a_return_reaches_a_caller_who_is_about_to_wait(race):
    @race(2, max_total=1)
    def _(world):
        world.expected["created"] = 1
        holder(world, world.release)
        newcomer(world, world.use)


def test_a_steal_and_the_owners_checkout_never_share(race):
    @race(2, max_total=1)
    def _(world):
        world.expected["created"] = 1
        owner(world, world.use)
        newcomer(world, world.use)


def test_one_return_serves_two_callers_in_turn(race):
    @race(1, max_total=1)
    def _(world):
        holder(world, world.release)
        waiter(world, world.use)
        newcomer(world, world.use)


def test_a_newcomer_never_overtakes_a_waiter(race):
    @race(1, max_total=1)
    def _(world):
        def release_and_come_again(lease):
            assert world.pool.metrics().waiting == 1
            world.release(lease)
            again = world.acquire()
            assert world.acquires == 3, "the waiter was overtaken"
            world.release(again)

        holder(world, release_and_come_again)
        waiter(world, world.use)


def test_a_return_by_another_thread_reaches_the_owner_at_max_size(race):
    @race(2, max_size=1)
    def _(world):
        leases = []

        @world.thread
        def lender():
            leases.append(world.acquire())
            world.start()
            world.use()

        newcomer(world, lambda: world.release(leases.pop()))


@reservoir_only_if_deeper
def test_a_discard_passes_its_place_on(race):
    @race(1, max_total=1)
    def _(world):
        holder(world, world.discard)
        newcomer(world, world.use)


def test_a_return_and_a_dial_both_find_a_home(race):
    @race(1, max_total=2)
    def _(world):
        holder(world, world.release)
        newcomer(world, world.use)


@reservoir_only_if_deeper
def test_a_caller_whose_dial_fails_gets_a_return_that_races_with_it(race):
    @race(1, max_total=2)
    def _(world):
        def refuse():
            raise ConnectionRefusedError

        def use():
            world.faults.append(refuse)
            world.use()
            world.faults.clear()

        holder(world, world.release)
        newcomer(world, use)


def test_a_caller_whose_dial_is_slow_and_the_owner_never_share(race, monkeypatch):
    monkeypatch.setattr("shardpool._core.waiter.OWN_DIAL_PATIENCE", 0.25)

    @race(1, max_total=2)
    def _(world):
        owner(world, world.use)
        newcomer(world, world.use)


@reservoir_only_if_deeper
def test_a_resize_and_a_return_leave_the_new_limit(race):
    @race(1, max_total=2)
    def _(world):
        holder(world, world.release)
        holder(world, world.release)
        newcomer(world, lambda: world.pool.resize(max_total=1))


@reservoir_only_if_deeper
def test_a_failed_dial_passes_its_place_on(race):
    @race(1, max_total=1)
    def _(world):
        def refuse():
            world.start()
            raise ConnectionRefusedError

        @world.thread
        def dialler():
            with pytest.raises(ConnectionRefusedError):
                world.use()

        world.faults.append(refuse)
        world.expected["connect_failures"] = 1
        newcomer(world, world.use)


@pytest.mark.parametrize("timeout", [0, 1])
def test_a_timeout_that_meets_a_grant_loses_nothing(race, timeout):
    @race(2, max_total=1)
    def _(world):
        def use():
            with suppress(PoolTimeout):
                world.use(timeout)

        world.expected["created"] = 1
        holder(world, world.release)
        newcomer(world, use)


def test_a_waiter_who_gives_up_passes_its_grant_on(race):
    @race(2, max_total=1)
    def _(world):
        world.expected["created"] = 1
        holder(world, world.release)
        waiter(world, world.use_unless_interrupted, "quitter")
        waiter(world, world.use, "stayer")


def test_a_thread_that_ends_leaves_its_connection_to_others(race):
    @race(2, max_total=1)
    def _(world):
        world.expected["created"] = 1
        owner(world, world.end_thread)
        newcomer(world, world.use)


def test_a_return_that_meets_a_close_is_closed(race):
    @race(2)
    def _(world):
        holder(world, world.release)
        newcomer(world, lambda: world.close(wait=inf), "closer")


def test_a_checkout_that_meets_a_close_leaves_nothing_open(race):
    @race(1)
    def _(world):
        owner(world, world.use_unless_closed)
        newcomer(world, world.close, "closer")


@reservoir_only_if_deeper
def test_a_dial_that_meets_a_close_leaves_nothing_open(race):
    @race(1)
    def _(world):
        newcomer(world, world.use_unless_closed)
        newcomer(world, world.close, "closer")


@reservoir_only_if_deeper
def test_a_close_wakes_a_waiter_whatever_is_returned(race):
    @race(1, max_total=1)
    def _(world):
        holder(world, world.release)
        waiter(world, world.use_unless_closed)
        newcomer(world, lambda: world.close(wait=inf), "closer")


def test_an_invalidated_connection_is_never_handed_out(race):
    @race(1, max_total=1)
    def _(world):
        def invalidate_and_use():
            world.invalidate()
            world.use()

        holder(world, world.release)
        newcomer(world, invalidate_and_use)


def test_a_refill_and_the_owner_stay_within_max_size(race):
    @race(1, max_size=1, min_idle=1, max_total=2)
    def _(world):
        def discard_first():
            world.discard(world.acquire())
            world.start()
            world.use()

        world.thread(discard_first)
        newcomer(world, world.reap, "reaper")


def test_an_inherited_dial_and_an_unpark_stay_within_max_size(explore):
    def scenario(scheduler):
        world = World(scheduler, reservoir=1, max_size=3, min_idle=1, max_total=5)
        faults, borrowed = world.faults, []

        @world.thread
        def donor():
            leases = [world.acquire() for _ in range(3)]
            scheduler.step(lambda: borrowed)
            faults.append(world.start)  # the next dial ends during the race
            scheduler.step(lambda: not faults)
            world.release(leases.pop())  # to the borrower, whose dial passes to this thread
            world.start()
            leases.append(world.acquire())
            scheduler.step(lambda: False, timeout=1)  # until the dial is over
            for lease in leases:
                world.release(lease)

        @world.thread
        def borrower():
            borrowed.append(world.acquire())
            scheduler.step(lambda: faults)
            borrowed.append(world.acquire())
            for lease in borrowed:
                world.release(lease)
            assert world.pool.metrics().parked == 1
            assert world.scheduler.stage is Stage.SETUP

    explore(scenario, preemptions=1)


def test_a_connection_moves_only_while_nobody_holds_it(race):
    @race(1, max_total=1, hooks=MOVES)
    def _(world):
        holder(world, world.release)
        newcomer(world, world.use)


def test_a_bound_connection_released_elsewhere_wakes_its_owner(explore):
    def scenario(scheduler):
        world, leases = World(scheduler, bound=True, max_size=1), []

        @world.thread
        def lender():
            leases.append(world.acquire())
            world.start()
            world.discard(world.acquire())

        newcomer(world, lambda: world.release(leases.pop()))

    explore(scenario, preemptions=1)
