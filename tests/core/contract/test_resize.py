"""`resize`, `min_total` and `wait`."""

from functools import partial
from math import inf

import pytest

from shardpool import PoolClosed, PoolTimeout, Reservoir, TooManyWaiters
from shardpool._engine import advance_clock, now
from tests.core.faults.checks import OFTEN, assert_full_capacity, cappable, movable, results
from tests.support.backend import Down, Fault
from tests.support.threads import PATIENCE, eventually


def resize(rig, **limits):
    rig.pool.resize(**limits)
    rig.backend.peak_open = 0


@cappable
def test_waiters_get_new_room_at_once_and_max_size_follows(rig):
    a, b = rig.start(2, max_total=1)
    lease = a.acquire()
    waiting = rig.queue(b, None)
    resize(rig, max_total=20)
    b.release(waiting.result(PATIENCE))
    a.release(lease)
    assert rig.pool.config.max_size == 20
    assert_full_capacity(rig, a)


@cappable
def test_a_lower_cap_closes_the_idle_and_then_the_first_to_come_back(rig):
    a, b = rig.start(2, max_total=5)
    leases = [a.acquire() for _ in range(3)]
    b.use(2)
    resize(rig, max_total=2)
    rig.expect(live=3, idle=0, closed=2)
    first = leases[1].conn
    for index in 1, 0, 2:
        a.release(leases[index])
    assert first.closed
    rig.expect(idle=2, yielded=3)
    assert_full_capacity(rig, a)


@movable
def test_a_lower_cap_empties_the_reservoir_and_ended_shards(rig):
    a, b = rig.start(2, min_idle=2, reservoir=Reservoir(2))
    a.use(5)
    a.end()
    resize(rig, max_total=1)
    rig.expect(closed=4)
    assert_full_capacity(rig, b)


def test_max_size_either_way(rig):
    a = rig.start(max_size=2)
    a.use(2)
    resize(rig, max_size=4)
    leases = [a.acquire() for _ in range(4)]
    a.release(leases.pop())
    resize(rig, max_size=1)
    for lease in leases:
        a.release(lease)
    assert a.local() == (1, 1)
    assert_full_capacity(rig, a)
    assert_full_capacity(rig, rig.actor())


@pytest.mark.kinds("bound-threads")
@pytest.mark.parametrize("option", ["max_total", "min_total"])
def test_a_thread_bound_pool_gets_no_total(rig, option):
    rig.start(0)
    with pytest.raises(ValueError, match=f"{option} cannot be used with a thread_bound"):
        rig.pool.resize(**{option: 1})


@pytest.mark.kinds("loops", "bound-loops")
def test_a_dial_that_a_resize_overtakes_is_closed(rig):
    a = rig.start(max_size=2)
    lease, gate = a.acquire(), rig.backend.hang("connect")
    waiting = a.start_acquire()
    gate.reached()
    resize(rig, max_size=1)
    gate.open()
    rig.expect(yielded=1, waiting=1)
    a.release(lease)
    a.release(waiting.result(PATIENCE))


@cappable
def test_the_other_limits(rig):
    a, b = rig.start(2, max_total=1)
    resize(rig, max_waiters=0, max_connecting=1, min_idle=1)
    a.do(rig.pool.warm)
    lease = a.acquire()
    with pytest.raises(TooManyWaiters):
        b.acquire()
    resize(rig, max_waiters=None)
    waiting = rig.queue(b)
    a.release(lease)
    b.release(waiting.result(PATIENCE))


def test_a_limit_that_was_lowered_to_fit_another_comes_back(rig):
    rig.start(0, min_idle=4)
    settled = []
    for max_size in 2, 8:
        rig.pool.resize(max_size=max_size)
        settled.append(rig.pool.config.min_idle)
    assert settled == [2, 4]


@cappable
def test_wait_does_not_count_retired_connections(rig):
    a = rig.start(min_total=2)
    a.do(rig.pool.wait)
    rig.pool.invalidate()
    a.do(rig.pool.wait)
    assert rig.pool.metrics().created == 4


def test_a_bad_value_changes_nothing(rig):
    rig.start(0)
    before = rig.pool.config
    for limits in {"max_size": 3, "max_total": 0}, {"max_total": 2, "min_total": 3}:
        with pytest.raises(ValueError, match="_total"):
            rig.pool.resize(**limits)
    assert rig.pool.config == before


@cappable
def test_wait_opens_min_total_and_the_pool_keeps_it(rig):
    a = rig.start(min_total=3, reap_interval=OFTEN)
    assert not rig.backend.conns
    a.do(rig.pool.wait)
    assert rig.pool.metrics().idle == 3
    (a if rig.awaiting else rig.actor()).use(3)
    rig.expect(created=3)

    a.discard(a.acquire())
    rig.expect(live=3)
    advance_clock(1801)
    eventually(lambda: all(conn.closed for conn in rig.backend.conns[:4]))
    rig.expect(live=3)


@cappable
def test_only_the_surplus_expires_by_idleness(rig):
    a = rig.start(min_total=2, reap_interval=OFTEN)
    a.do(rig.pool.wait)
    a.use(5)
    created = rig.pool.metrics().created
    advance_clock(601)
    rig.expect(live=2, created=created, expired_by_idleness=created - 2)


@cappable
def test_first_use_and_resize_open_it_too(rig):
    rig.start(min_total=2).use()
    rig.expect(live=2)
    resize(rig, min_total=4)
    rig.expect(live=4)


@cappable
def test_wait_retries_a_backend_that_is_not_up_yet(rig):
    a = rig.start(min_total=2)
    rig.backend.outage = Down
    waiting = a.start(rig.pool.wait, None)
    eventually(lambda: rig.pool.metrics().connect_failures > 6)
    rig.backend.outage = None
    results([waiting])


@cappable
def test_wait_gives_a_wrong_password_a_timeout_or_a_close(rig):
    a = rig.start(min_total=1)
    rig.backend.outage = Fault
    with pytest.raises(Fault):
        a.do(rig.pool.wait, None)
    rig.backend.go_silent()
    with pytest.raises(PoolTimeout, match="0 of min_total=1"):
        a.do(rig.pool.wait, 0.01)
    waiting = a.start(rig.pool.wait, None)
    rig.actor().do(rig.pool.close)
    assert type(waiting.exception(PATIENCE)) is PoolClosed


@cappable
def test_wait_is_not_failed_by_a_dial_that_began_before_it(rig):
    a = rig.start(min_total=1)
    earlier, later = rig.backend.hang("connect"), rig.backend.go_silent()
    with pytest.raises(PoolTimeout):
        a.do(rig.pool.wait, 0.01)
    earlier.reached()
    look = partial(rig.pool._runner.state.await_total, now(), inf)  # as a second `wait` does
    earlier.open(Fault("an old password"))
    rig.expect(connect_failures=1)
    assert look() is False
    later.open(refusal := Fault("a wrong password"))
    eventually(lambda: look() is refusal)


@cappable
def test_a_slow_failure_after_wait_has_given_up_is_soon_tried_again(rig):
    a = rig.start(min_total=1, reap_interval=OFTEN)
    slow = rig.backend.hang("connect")
    with pytest.raises(PoolTimeout):
        a.do(rig.pool.wait, 0)
    slow.reached()
    advance_clock(0.5)
    slow.open(Down())
    rig.expect(live=1, connect_failures=1)
