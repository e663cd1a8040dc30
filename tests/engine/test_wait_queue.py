"""The queue against a plain list, and what a saturated pool does without the core."""

import random
import threading

import pytest

import shardpool
from shardpool import Lease, Pool
from shardpool._engine import ThreadWaker, WaiterBase
from shardpool._engine.states import IN_QUEUE, WaiterState
from shardpool._pools.shard import PoolShard
from tests.engine.test_hit_path import modules_called
from tests.support.backend import CHECKS, Backend, make_manager
from tests.support.threads import PATIENCE


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_whom_a_search_of_all_waiters_would(seed):
    def oldest(wanted):
        found = [each for each in waiters if each.state in IN_QUEUE and wanted(each)]
        return min(found, key=lambda each: each.turn, default=None)

    def has_room(waiter):
        return waiter.shard.size < 1

    dice, pool = random.Random(seed), Pool(make_manager(Backend()), max_size=1)
    queue, shards = pool._runner.state.queue, [PoolShard(pool._runner, Lease, None) for _ in "abcd"]
    waiters = [WaiterBase(Lease(dice.choice(shards)), ThreadWaker()) for _ in range(12)]
    for _ in range(1000):
        waiter, shard = dice.choice(waiters), dice.choice(shards)
        if waiter.state not in IN_QUEUE and dice.random() < 0.5:
            waiter.turn = 0  # else it comes back with its old turn
        waiter.set_state(dice.choice([*IN_QUEUE, WaiterState.NEW]))
        if dice.random() < 0.2:
            shard.shrink() if shard.size else shard.grow()
        queued = [each for each in waiters if each.state == WaiterState.QUEUED]
        assert queue.first() is oldest(has_room)
        assert queue.first_queued() is oldest(lambda each: has_room(each) and each in queued)  # noqa: B023
        assert queue.first_in(shard) is oldest(lambda each: each.shard is shard)  # noqa: B023
        assert queue.queued == len(queued)
        assert queue.pending == sum(each.waiting for each in shards)
        assert queue.pending == sum(each.state in IN_QUEUE for each in waiters)
    for waiter in waiters:
        waiter.set_state(WaiterState.DONE)


@pytest.mark.kinds("threads")
@pytest.mark.parametrize("options", [{}, {"max_waiters": 5}, {"on_event": id}])
def test_at_the_cap_a_wait_and_a_hand_off_need_no_transition_however_often_metrics_are_read(
    rig, options
):
    def watched(call):
        return modules_called(lambda: results.append(call()))

    a, b = rig.start(2, max_total=1, hooks=CHECKS, **options)
    results, lease = [], a.acquire()
    turn = rig.queue(b)
    a.release(lease)
    lease = turn.result(PATIENCE)
    waiting = a.start(watched, rig.pool.acquire)
    rig.expect(waiting=1, waits=2)
    lease.conn.holder = None
    called = b.do(watched, lease.release) | waiting.result(PATIENCE)
    assert "shardpool._core.state" not in called
    assert bool(called) == (shardpool.engine == "atomics" or "on_event" in options)
    a.release(next(filter(None, results)))


def test_a_wake_ends_one_wait_whether_it_comes_before_or_during_it():
    waker = ThreadWaker()
    waker.wake()
    waker.wake()
    waker.wait(float("inf"))
    (sleeper := threading.Thread(target=waker.wait, args=[float("inf")], daemon=True)).start()
    sleeper.join(0.02)
    assert sleeper.is_alive()
    waker.wake()
    sleeper.join(PATIENCE)
    assert not sleeper.is_alive()
