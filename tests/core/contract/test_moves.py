"""The reservoir, threads that end, and the hooks around a move."""

import pytest

from shardpool import PoolError, PoolTimeout, Reservoir
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, MOVES
from tests.support.rig import MOVABLE
from tests.support.threads import PATIENCE, eventually

pytestmark = pytest.mark.kinds(*MOVABLE)
hooked = pytest.mark.kinds("hooked-threads", "loops")


def test_surplus_is_parked_and_the_oldest_is_claimed_first(rig):
    a, b = rig.start(2, min_idle=1, reservoir=Reservoir(2))
    _kept, first, second, _refused = a.use(4)
    assert a.local() == (2, 2)
    rig.expect(parked=2, live=2)
    assert b.use(2) == [first, second]
    rig.expect(created=4, unparked=2)


def test_claiming_what_one_opened_is_not_counted_as_unparked(rig):
    a = rig.start(reservoir=Reservoir(1))
    assert a.use() == a.use()
    rig.expect(parked=1, unparked=0)


@pytest.mark.kinds("threads", "hooked-threads")
def test_a_lazy_reservoir_steals_rather_than_dial_and_a_dial_lets_each_keep_one_again(rig):
    a, b = rig.start(2, reservoir=Reservoir(2, lazy=True))
    assert a.use() == b.use()
    rig.expect(created=1, parked=1, stolen=1)
    lease = a.acquire()
    b.use()
    a.release(lease)
    rig.expect(created=2, idle=2, parked=0, stolen=1)


@pytest.mark.kinds("loops")
def test_a_lazy_reservoir_dials_rather_than_wait_for_another_loop(rig):
    a, b = rig.start(2, reservoir=Reservoir(2, lazy=True))
    assert a.use() != b.use()


@pytest.mark.kinds("threads")
def test_an_expired_connection_hides_no_other_from_a_steal(rig):
    a, b, c = rig.start(3, idle_timeout=100, reservoir=Reservoir(2, lazy=True))
    first, second = a.acquire(), b.acquire()
    kept = second.conn
    a.release(first)
    rig.pool._runner.state.reap(a.do(rig.pool._runner.current_shard))  # as its timer does
    advance_clock(101)
    b.release(second)
    assert c.use() == [kept]


def test_a_lazy_reservoir_leaves_each_shard_one_until_one_is_stolen(rig):
    a, b, c, late = rig.start(4, max_total=2, reservoir=Reservoir(2, lazy=True))
    leases = a.acquire(), b.acquire()
    conns = [lease.conn for lease in leases]
    a.release(leases[0])
    b.release(leases[1])
    assert b.use() + a.use() == conns[::-1]
    rig.expect(idle=2, parked=0)
    c.use()
    rig.expect(idle=1, parked=1, stolen=1)
    for each in late, b, a:
        each.use()
    rig.expect(idle=0, parked=2, stolen=1)


@pytest.mark.parametrize("look", ["maintain", "demand"])
def test_a_lazy_reservoir_lets_spares_go_idle_once_the_stealing_is_over(rig, look):
    a, b = rig.start(2, max_total=3, idle_timeout=100, reservoir=Reservoir(3, lazy=True))
    a.use(3)
    b.use(3)
    rig.expect(parked=3, stolen=1)
    getattr(rig.pool._runner, look)()  # as the pool's timer does, and its budget
    for _ in range(6):
        advance_clock(20)
        b.use()
    rig.pool._runner.maintain()
    rig.expect(idle=1, parked=0, expired_by_idleness=2)


def test_a_full_shard_takes_nothing_from_the_reservoir(rig):
    a, b = rig.start(2, max_size=1, reservoir=Reservoir(2))
    lease = a.acquire()
    b.use()
    with pytest.raises(PoolTimeout, match="max_size"):
        a.acquire(0)
    rig.expect(parked=1)
    a.release(lease)


@hooked
def test_a_full_reservoir_refuses_a_connection_still_whole(rig):
    a = rig.start(reservoir=Reservoir(1))
    parked, refused = a.use(2)
    assert (parked.calls, refused.calls) == (["detach"], [])


@hooked
@pytest.mark.parametrize("route", ["reservoir", "steal", "hand-off", "orphan"])
@pytest.mark.parametrize("failing", [None, *MOVES])
def test_every_move_is_hooked_and_a_failure_costs_that_connection_only(rig, route, failing):
    reservoir = Reservoir(1) if route == "reservoir" else None
    a, b = rig.start(2, max_total=1, reservoir=reservoir)
    lease = a.acquire()
    conn = lease.conn
    if failing:
        rig.backend.fail(failing)
    waiter = rig.queue(b) if route == "hand-off" else None
    a.release(lease)
    if route == "orphan":
        a.end()
    lease = (waiter or b.start_acquire()).result(PATIENCE)
    assert (lease.conn is conn) == (failing is None) != conn.closed
    assert conn.calls == ["detach", "disconnect" if failing == "detach" else "attach"]
    b.release(lease)
    rig.expect(parked=reservoir is not None)


@hooked
def test_a_parked_connection_that_cannot_be_attached_is_not_disconnected(rig):
    a = rig.start(reservoir=Reservoir(1))
    [conn] = a.use()
    rig.backend.fail("attach")
    assert a.do(rig.pool.close, PATIENCE)
    assert conn.calls == ["detach", "attach"]


def test_a_move_keeps_age_and_use_count(rig):
    a, b = rig.start(2, reservoir=Reservoir(1), hooks=CHECKS)
    [conn] = a.use()
    advance_clock(100)
    assert b.use() == [conn]
    [meta] = conn.metas
    assert meta.uses == 1
    assert meta.age >= meta.idle_for >= 100


def test_what_a_thread_leaves_serves_the_next(rig):
    a, b = rig.start(2)
    conns = a.use(2)
    a.end()
    rig.expect(live=2, idle=2, acquires=2)
    assert set(b.use(2)) == set(conns)
    rig.expect(created=2, stolen=2, acquires=4)


def test_what_a_thread_leaves_is_reaped_but_not_refilled(rig):
    a = rig.start(min_idle=1, reap_interval=0.005)
    a.do(rig.pool.warm)
    a.end()
    advance_clock(601)
    rig.expect(live=0, closed=1, created=1)


@pytest.mark.kinds("threads")
def test_a_thread_that_was_only_ever_handed_a_connection_has_it_reaped(rig):
    """The native engine queues the third by itself, as the second has found the pool full."""
    a, b, c = rig.start(3, max_total=1, reap_interval=0.005)
    lease = a.acquire()
    second, third = rig.queue(b), rig.queue(c)
    a.release(lease)
    b.release(second.result(PATIENCE))
    c.release(third.result(PATIENCE))
    advance_clock(601)
    rig.expect(live=0, closed=1)


@pytest.mark.kinds("threads")
def test_an_adopted_shard_is_reaped_and_refilled(rig):
    a, b = rig.start(2, min_idle=1, reap_interval=0.005)
    a.do(rig.pool.warm)
    a.end()
    b.use()
    advance_clock(3601)
    eventually(lambda: rig.pool.metrics().closed and b.local() == (1, 1))


@pytest.mark.kinds("threads", "hooked-threads")
def test_a_lease_outlives_its_thread(rig):
    a, b = rig.start(2, max_total=1, hooks=CHECKS)
    lease = a.acquire()
    conn = lease.conn
    a.end()
    b.exit(lease)
    assert b.use() == [conn]


@pytest.mark.kinds("bound-threads", "bound-loops")
def test_bound_connections_close_with_their_thread(rig):
    a = rig.start()
    conns = a.use(2)
    a.end()
    assert all(conn.closed for conn in conns)
    rig.expect(live=0, closed=2)


@pytest.mark.kinds("bound-threads", "bound-loops", "loops")
def test_a_lease_whose_home_is_gone_is_dropped_and_says_that_it_did_not_commit(rig):
    a, b = rig.start(2, hooks=CHECKS)
    lease = a.acquire()
    conn = lease.conn
    a.end()
    with pytest.raises(PoolError, match="not committed"):
        b.exit(lease)
    rig.expect(live=0, closed=1)
    assert conn.calls == []
    conn.closed = True  # left to its own finalizer
