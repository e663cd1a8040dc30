"""The limits, stealing, and the queue."""

import pytest

from shardpool import PoolTimeout, Reservoir, TooManyWaiters
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Fault
from tests.support.rig import CAPPABLE, MOVABLE
from tests.support.threads import PATIENCE

pytestmark = pytest.mark.kinds(*CAPPABLE)


@pytest.mark.kinds(*CAPPABLE, "bound-threads")
def test_max_size_limits_one_thread_and_not_another(rig):
    a, b = rig.start(2, max_size=1)
    lease = a.acquire()
    with pytest.raises(PoolTimeout, match="max_size=1 reached, and this thread holds 1"):
        a.acquire(0)
    waiter = rig.queue(a)
    b.use()
    assert not waiter.done()
    b.release(lease)
    a.release(waiter.result(PATIENCE))
    rig.expect(waits=1, waits_at_max_size=1, timeouts=1, timeouts_at_limit=1)


def test_at_the_cap_an_idle_connection_is_taken_from_a_sleeping_thread(rig):
    a, b = rig.start(2, max_total=1, min_idle=1)
    [conn] = a.use()
    moved = b.use() == [conn]
    assert moved == (rig.kind in MOVABLE) != conn.closed
    assert (a.local(), b.local()) == ((0, 0), (1, 1))
    rig.expect(stolen=moved)


def test_a_timeout_at_the_cap_names_it(rig):
    a, b = rig.start(2, max_total=1)
    lease = a.acquire()
    # One whose time is up before it can queue has not waited, so try until one has.
    while not rig.pool.metrics().waits:
        with pytest.raises(PoolTimeout, match=r"max_total=1 reached \(1 open, 0 parked, 0 dial"):
            b.acquire(0.01)
    rig.expect(waits_at_max_total=1, waiting=0)
    a.release(lease)


@pytest.mark.parametrize("reservoir", [False, True])
@pytest.mark.kinds(*MOVABLE)
def test_waiters_are_served_in_order_and_a_returner_goes_to_the_back(rig, reservoir):
    holder, *others = rig.start(5, max_total=1, reservoir=Reservoir(1) if reservoir else None)
    lease = holder.acquire()
    line = [(actor, rig.queue(actor)) for actor in others]
    for _ in range(10):
        holder.release(lease)
        line.append((holder, rig.queue(holder)))
        holder, turn = line.pop(0)
        lease = turn.result(PATIENCE)
        assert not any(later.done() for _, later in line)
    holder.release(lease)
    for actor, turn in line:
        actor.release(turn.result(PATIENCE))
    rig.expect(created=1, waits=14)


def test_a_waiter_whose_shard_is_full_holds_up_nobody(rig):
    a, b, c = rig.start(3, max_total=2, max_size=1)
    of_a, of_b = a.acquire(), b.acquire()
    stuck, behind = rig.queue(a), rig.queue(c)
    b.release(of_b)
    c.release(behind.result(PATIENCE))
    assert not stuck.done()
    c.release(of_a)
    a.release(stuck.result(PATIENCE))


def test_a_waiter_whose_grant_is_rejected_keeps_its_turn(rig):
    a, b, c = rig.start(3, max_total=1, hooks=CHECKS)
    lease = a.acquire()
    first, second = rig.queue(b), rig.queue(c)
    rig.backend.fail("recycle")
    a.release(lease)
    lease = first.result(PATIENCE)
    assert not second.done()
    advance_clock(1)
    b.release(lease)
    c.release(second.result(PATIENCE))
    rig.expect(waits=2)


def test_a_waiter_that_times_out_leaves_the_line_intact(rig):
    a, b, c, d = rig.start(4, max_total=1)
    lease = a.acquire()
    first = rig.queue(b)
    with pytest.raises(PoolTimeout):
        c.acquire(0.01)
    second = rig.queue(d)
    advance_clock(2)
    a.release(lease)
    b.release(first.result(PATIENCE))
    d.release(second.result(PATIENCE))
    metrics = rig.pool.metrics()
    assert metrics.wait_seconds >= 4
    assert sum(metrics.wait_counts) >= metrics.waits == 3


@pytest.mark.parametrize("most", [0, 2])
def test_callers_beyond_max_waiters_are_refused_at_once(rig, most):
    a, late = rig.start(2, max_total=1, max_waiters=most)
    lease = a.acquire()
    waiters = [rig.queue(rig.actor()) for _ in range(most)]
    with pytest.raises(TooManyWaiters, match=f"max_waiters={most}"):
        late.acquire()
    a.release(lease)
    for waiter in waiters:
        a.release(waiter.result(PATIENCE))
    rig.expect(waits=most, timeouts=0)


def test_max_connecting_holds_dials_back_until_one_ends(rig):
    a, b, c = rig.start(3, max_connecting=1)
    gate = rig.backend.hang("connect")
    failing = a.start_acquire()
    gate.reached()
    waiter = rig.queue(b)
    with pytest.raises(PoolTimeout, match="max_connecting=1 reached"):
        c.acquire(0)
    gate.open(Fault())
    assert isinstance(failing.exception(PATIENCE), Fault)
    b.release(waiter.result(PATIENCE))
    rig.expect(waits_at_max_connecting=1)


def test_a_close_in_flight_still_counts_against_the_cap(rig):
    a, b = rig.start(2, max_total=1)
    gate = rig.backend.hang("disconnect")
    a.start_end(a.acquire(), "discard")
    gate.reached()
    waiter = rig.queue(b)
    gate.open()
    b.release(waiter.result(PATIENCE))


def test_a_caller_relies_on_an_abandoned_dial_only_for_a_while(rig):
    a = rig.start()
    lease = a.acquire()
    gate = rig.backend.hang("connect")
    served = a.start_acquire()
    gate.reached()
    rig.actor().release(lease)
    lease = served.result(PATIENCE)
    a.use()  # the hung dial is a spare by now
    assert rig.backend.calls["connect"] == 3
    a.release(lease)


@pytest.mark.parametrize("error", [None, Fault()])
def test_the_end_of_an_abandoned_dial_serves_the_next_caller(rig, error):
    a = rig.start(max_size=2, max_total=2, hooks=CHECKS)
    lease = a.acquire()
    gate = rig.backend.hang("connect")
    served = a.start_acquire()
    gate.reached()
    rig.actor().release(lease)
    lease = served.result(PATIENCE)
    heir = a.start_acquire()
    gate.open(error)
    assert heir.result(PATIENCE).conn.calls == ([] if error else ["recycle"])
    a.release(heir.result())
    a.release(lease)
    rig.expect(created=2)


def test_a_caller_whose_own_connection_fails_its_check_goes_before_later_ones(rig):
    a, b = rig.start(2, max_total=1, hooks=CHECKS)
    a.use()
    gate = rig.backend.hang("recycle")
    first = a.start_acquire()
    gate.reached()
    second = rig.queue(b)
    gate.open(Fault())
    lease = first.result(PATIENCE)
    assert not second.done()
    a.release(lease)
    b.release(second.result(PATIENCE))


@pytest.mark.parametrize("warmed", [False, True])
def test_max_waiters_does_not_refuse_one_who_waits_for_its_own_expired_connection(rig, warmed):
    a = rig.start(max_total=1, max_waiters=0, min_idle=1)
    a.do(rig.pool.warm) if warmed else a.use()
    rig.pool.invalidate()
    assert a.use()[0].number == 2


@pytest.mark.kinds(*MOVABLE)
@pytest.mark.parametrize("max_waiters", [None, 3])
def test_a_saturated_pool_keeps_order_and_count(rig, max_waiters):
    holder, *others = rig.start(4, max_total=1, hooks=CHECKS, max_waiters=max_waiters)
    lease = holder.acquire()
    line = [(actor, rig.queue(actor)) for actor in others]
    for _ in range(60):
        holder.release(lease)
        returner, (holder, turn) = holder, line.pop(0)
        lease = turn.result(PATIENCE)
        line.append((returner, rig.queue(returner)))
    rig.expect(waits=63, waiting=3, acquires=61, created=1)
    assert sum(rig.pool.metrics().wait_counts) == 60
    holder.do(rig.pool.close)
    holder.release(lease)


def test_a_caller_who_awaits_a_dial_is_pending_but_not_waiting(rig):
    dial = rig.backend.hang("connect")
    a = rig.start()
    acquiring = a.start_acquire()
    rig.expect(pending=1, waiting=0)
    dial.open()
    a.release(acquiring.result(PATIENCE))
    rig.expect(pending=0)
