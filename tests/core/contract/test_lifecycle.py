"""Expiry, the reaper, `warm`, `invalidate` and `close`."""

import pytest

from shardpool import PoolClosed, PoolTimeout, Reservoir
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Fault
from tests.support.rig import CAPPABLE, MOVABLE
from tests.support.threads import PATIENCE, eventually

unbound = pytest.mark.kinds(*CAPPABLE)
movable = pytest.mark.kinds(*MOVABLE)
OFTEN = 0.005


@pytest.mark.parametrize("hooks", [(), CHECKS])
@pytest.mark.parametrize(
    ("option", "counter"),
    [("max_lifetime", "expired_by_age"), ("idle_timeout", "expired_by_idleness")],
)
def test_an_expired_connection_is_never_checked_or_handed_out(rig, hooks, option, counter):
    a = rig.start(hooks=hooks, **{option: 100})
    [conn] = a.use()
    advance_clock(80)
    assert a.use() == [conn]
    advance_clock(101)
    assert a.use() != [conn]
    rig.expect(closed=1, **{counter: 1})
    assert len(conn.metas) == bool(hooks)


def test_a_lease_outlasts_every_limit_and_only_age_closes_it_on_return(rig):
    a = rig.start(max_lifetime=1000, idle_timeout=100, reap_interval=OFTEN)
    for seconds, closed in [(500, False), (501, True)]:
        lease = a.acquire()
        conn = lease.conn
        advance_clock(seconds)
        a.release(lease)
        assert conn.closed == closed


def test_limits_can_be_switched_off(rig):
    a = rig.start(max_lifetime=None, idle_timeout=None)
    conns = a.use()
    advance_clock(100_000)
    assert a.use() == conns


def test_max_uses_retires_on_return(rig):
    a = rig.start(max_uses=2)
    [conn] = a.use()
    assert a.use() == [conn]
    assert conn.closed
    rig.expect(expired_by_uses=1)


@unbound
def test_the_reaper_closes_the_expired_and_refills(rig):
    a = rig.start(min_idle=2, reap_interval=OFTEN)
    a.do(rig.pool.warm)
    rig.expect(idle=2, created=2)
    advance_clock(601)
    rig.expect(idle=2, closed=2, created=4)


@movable
def test_the_reaper_closes_expired_parked_connections_and_keeps_the_rest_in_order(rig):
    a = rig.start(reservoir=Reservoir(3), reap_interval=OFTEN)
    old, *young = leases = [a.acquire() for _ in range(3)]
    conns = [lease.conn for lease in leases]
    a.release(old)
    advance_clock(400)
    for lease in young:
        a.release(lease)
    advance_clock(400)
    rig.expect(parked=2, closed=1)
    assert a.use(2) == conns[1:]


@unbound
def test_a_failed_refill_backs_off_and_then_recovers(rig):
    a = rig.start(min_idle=1, reap_interval=OFTEN)
    a.do(rig.pool.warm)
    rig.backend.fail("connect", 3)
    rig.pool.invalidate()
    rig.expect(connect_failures=3, created=2, idle=1)


@pytest.mark.kinds("bound-threads")
def test_a_bound_shard_is_reaped_at_its_threads_next_touch(rig):
    a = rig.start(reap_interval=OFTEN)
    old, used = a.use(2)
    advance_clock(400)
    a.use()
    advance_clock(400)
    eventually(lambda: a.use() == [used] and old.closed)


def test_warm_fills_the_callers_shard_only(rig):
    a, b = rig.start(2, min_idle=9, max_size=3)
    a.do(rig.pool.warm)
    a.do(rig.pool.warm)
    assert (a.local(), b.local()) == ((3, 3), (0, 0))
    rig.expect(created=3, acquires=0)


def test_warm_raises_what_a_dial_raises(rig):
    a = rig.start(min_idle=2)
    rig.backend.fail("connect")
    with pytest.raises(Fault):
        a.do(rig.pool.warm)


@unbound
def test_warm_keeps_to_acquire_timeout(rig):
    a = rig.start(min_idle=2, acquire_timeout=0.01)
    rig.backend.hang("connect")
    with pytest.raises(PoolTimeout, match="dialling"):
        a.do(rig.pool.warm)


@unbound
def test_warm_never_steals_and_stops_quietly_at_the_cap(rig):
    a, b = rig.start(2, min_idle=2, max_total=3)
    a.do(rig.pool.warm)
    b.do(rig.pool.warm)
    assert (a.local(), b.local()) == ((2, 2), (1, 1))


@movable
def test_warm_tries_the_reservoir_first(rig):
    a, b = rig.start(2, min_idle=1, reservoir=Reservoir(1))
    _, parked = a.use(2)
    b.do(rig.pool.warm)
    assert b.use() == [parked]
    rig.expect(created=2)


def test_invalidate_retires_the_idle_and_lets_a_lease_finish(rig):
    a = rig.start(hooks=CHECKS)
    old = a.use(2)
    lease = a.acquire()
    rig.pool.invalidate()
    assert a.use()[0] not in old
    a.exit(lease)
    assert old[1].calls[-2:] == ["commit", "disconnect"]
    rig.expect(closed=2, invalidated=2)


def test_a_dial_that_began_before_invalidate_is_not_handed_out(rig):
    a = rig.start(max_size=1)
    gate = rig.backend.hang("connect")
    caller = a.start_acquire()
    gate.reached()
    rig.pool.invalidate()
    gate.open()
    assert caller.result(PATIENCE).conn.number == 2
    a.release(caller.result())


def test_close_ends_the_idle_now_and_a_lease_on_return(rig):
    a = rig.start()
    idle, leased = a.use(2)
    lease = a.acquire()
    assert not a.do(rig.pool.close)
    assert (rig.pool.closed, idle.closed, leased.closed) == (True, True, False)
    for actor in (a, rig.actor()):
        for call in (rig.pool.acquire, rig.pool.warm):
            with pytest.raises(PoolClosed):
                actor.do(call)
    a.release(lease)
    assert leased.closed
    assert a.do(rig.pool.close)
    assert "closed" in repr(rig.pool)


@unbound
def test_close_can_wait_for_other_shards_and_leases(rig):
    a, b = rig.start(2)
    a.use(2)
    lease = a.acquire()
    assert not b.do(rig.pool.close, 0.01)
    closing = b.start(rig.pool.close, float("inf"))
    a.release(lease)
    assert closing.result(PATIENCE)
    assert not rig.backend.open


@movable
def test_close_empties_the_reservoir(rig):
    a, b = rig.start(2, reservoir=Reservoir(4))
    a.use(3)
    assert b.do(rig.pool.close)
    assert not rig.backend.open


def test_close_fails_a_waiter_at_once(rig):
    a, b = rig.start(2, max_size=1)
    lease = a.acquire()
    waiter = rig.queue(a)
    b.do(rig.pool.close)
    assert isinstance(waiter.exception(PATIENCE), PoolClosed)
    a.release(lease)


def test_the_pool_as_a_context_manager_closes(rig):
    a = rig.start()
    prefix = "__a" if rig.awaiting else "__"
    assert a.do(getattr(rig.pool, f"{prefix}enter__")) is rig.pool
    [conn] = a.use()
    a.do(getattr(rig.pool, f"{prefix}exit__"), None, None, None)
    assert conn.closed


@unbound
def test_warm_waits_for_a_refill_in_flight_rather_than_dial_again(rig):
    a = rig.start(min_idle=1, reap_interval=OFTEN)
    a.do(rig.pool.warm)
    gate = rig.backend.hang("connect")
    rig.pool.invalidate()
    gate.reached()
    warming = a.start(rig.pool.warm)
    with pytest.raises(TimeoutError):
        warming.result(OFTEN)
    gate.open()
    warming.result(PATIENCE)
    assert rig.backend.calls["connect"] == 2


@unbound
def test_the_reaper_counts_a_dial_in_flight_towards_min_idle(rig):
    a = rig.start(min_idle=1, reap_interval=OFTEN)
    rig.backend.hang("connect", 9)
    with pytest.raises(PoolTimeout):
        a.acquire(0)
    before = a.local()
    with pytest.raises(PoolTimeout):
        rig.actor().acquire(10 * OFTEN)
    assert a.local() == before


@unbound
def test_a_hung_refill_holds_up_only_its_own_place(rig):
    a = rig.start(min_idle=3, reap_interval=OFTEN)
    a.do(rig.pool.warm)
    rig.backend.hang("connect")
    rig.pool.invalidate()
    rig.expect(closed=3, idle=2)


@unbound
def test_close_ends_a_warm_that_waits_for_a_dial(rig):
    a, b = rig.start(2, min_idle=1, acquire_timeout=None)
    gate = rig.backend.hang("connect")
    warming = a.start(rig.pool.warm)
    gate.reached()
    b.do(rig.pool.close)
    assert isinstance(warming.exception(PATIENCE), PoolClosed)


def test_warm_makes_up_for_a_dial_that_was_invalidated(rig):
    a = rig.start(min_idle=2)
    gate = rig.backend.hang("connect")
    warming = a.start(rig.pool.warm)
    gate.reached()
    rig.pool.invalidate()
    gate.open()
    warming.result(PATIENCE)
    assert a.local() == (2, 2)
