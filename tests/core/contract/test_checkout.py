"""Where a connection comes from, and what checks it."""

import contextvars
import threading
from datetime import timedelta

import pytest

from shardpool import Manager, Pool, PoolTimeout
from tests.support.backend import CHECKS, Fault
from tests.support.rig import CAPPABLE
from tests.support.threads import PATIENCE


def test_nothing_is_opened_before_the_first_acquire(rig):
    a = rig.start(min_idle=2)
    assert a.local() == (0, 0)
    assert not rig.backend.calls


def test_the_most_recently_returned_is_reused(rig):
    a = rig.start()
    *_, last = a.use(3)
    assert a.use() == a.use() == [last]
    assert a.local() == (3, 3)
    rig.expect(created=3, acquires=5, live=3, idle=3)


def test_the_order_holds_for_many_idle_connections(rig):
    a = rig.start(max_size=None)
    returned = a.use(70)
    assert a.use(70) == returned[::-1]


def test_below_any_cap_a_thread_dials_rather_than_steals(rig):
    a, b = rig.start(2)
    assert a.use() != b.use()
    assert a.local() == b.local() == (1, 1)
    rig.expect(stolen=0, skewed=1)


def test_a_used_connection_is_recycled_and_a_new_one_is_not(rig):
    a = rig.start(hooks=CHECKS)
    [conn] = a.use()
    assert conn.calls == ["reset"]
    a.use()
    assert conn.calls == ["reset", "recycle", "reset"]


@pytest.mark.parametrize(("timeout", "most"), [((), 30), ((7,), 7), ((timedelta(seconds=5),), 5)])
def test_recycle_is_told_of_the_connection_and_the_deadline(rig, timeout, most):
    a = rig.start(hooks=CHECKS)
    rig.pool.invalidate()
    [conn] = a.use()
    a.release(a.acquire(*timeout))
    a.release(a.acquire(None))
    limited, unlimited = conn.metas
    assert (limited.uses, unlimited.uses, limited.generation) == (1, 2, 1)
    assert 0 <= limited.idle_for <= limited.age < PATIENCE
    assert most - 4 < limited.time_left <= most
    assert unlimited.time_left is None


def test_a_rejected_connection_is_closed_and_the_next_is_tried(rig):
    a = rig.start(hooks=CHECKS)
    oldest, *newer = a.use(3)
    rig.backend.fail("recycle", 2)
    assert a.use() == [oldest]
    rig.expect(recycle_failures=2, closed=2, created=3)
    assert all(conn.closed for conn in newer)


def test_a_dial_error_reaches_its_caller_unchanged_and_frees_the_place(rig):
    a = rig.start(max_size=1)
    rig.backend.fail("connect", error=(error := Fault()))
    assert a.start_acquire().exception(PATIENCE) is error
    a.use()
    rig.expect(connect_failures=1, created=1, acquires=1)


@pytest.mark.kinds(*CAPPABLE)
def test_a_dial_outlives_its_caller_and_joins_the_pool(rig):
    a = rig.start()
    gate = rig.backend.hang("connect")
    with pytest.raises(PoolTimeout, match="dialling"):
        a.acquire(0.01)
    assert a.local() == (1, 0)
    gate.open()
    rig.expect(idle=1, timeouts=1, timeouts_at_limit=0, waits=0)
    a.use()
    rig.expect(created=1)


@pytest.mark.kinds(*CAPPABLE)
def test_a_late_dial_error_is_logged_without_its_text_and_causes_later_timeouts(rig, caplog):
    a = rig.start(name="orders")
    gate = rig.backend.hang("connect")
    with pytest.raises(PoolTimeout):
        a.acquire(0)
    gate.open(error := Fault("password=hunter2"))
    rig.expect(connect_failures=1)
    rig.backend.hang("connect")
    with pytest.raises(PoolTimeout, match=r"'orders'.*the last dial raised Fault") as raised:
        a.acquire(0.01)
    assert raised.value.__cause__ is error
    assert isinstance(raised.value, TimeoutError)
    assert "hunter2" not in caplog.text + str(raised.value)


@pytest.mark.kinds(*CAPPABLE)
def test_a_zero_timeout_never_waits_but_starts_a_dial(rig):
    a = rig.start(acquire_timeout=0, hooks=CHECKS)
    gate = rig.backend.hang("connect")
    with pytest.raises(PoolTimeout):
        a.acquire()
    gate.open()
    rig.expect(idle=1)
    a.use()


@pytest.mark.kinds(*CAPPABLE)
def test_a_caller_takes_a_return_that_beats_its_dial(rig):
    a, b = rig.start(2)
    lease = a.acquire()
    conn = lease.conn
    gate = rig.backend.hang("connect")
    second = a.start_acquire()
    gate.reached()
    b.release(lease)
    assert second.result(PATIENCE).conn is conn
    gate.open()
    rig.expect(live=2, idle=1)
    a.release(second.result())


@pytest.mark.parametrize("timeout", [-1, -1.0, float("nan"), "5", True])
def test_a_bad_timeout_is_refused_and_costs_nothing(rig, timeout):
    a = rig.start()
    conns = a.use()
    with pytest.raises((TypeError, ValueError), match="timeout"):
        a.acquire(timeout)
    assert a.use() == conns


@pytest.mark.parametrize("timeout", [float("inf"), 10**400, 1e300])
def test_an_endless_timeout_is_no_limit(rig, timeout):
    a = rig.start(hooks=CHECKS)
    for _ in range(2):
        a.release(a.acquire(timeout))
    rig.expect(acquires=2, recycle_failures=0)
    assert rig.backend.conns[0].metas[0].time_left is None


def test_dials_run_on_a_named_daemon_in_a_copy_of_the_callers_context():
    request = contextvars.ContextVar("request", default=None)

    class Witness(Manager):
        def connect(self):
            thread = threading.current_thread()
            return request.get(), thread.daemon, thread.name

    request.set("mine")
    with Pool(Witness(), name="orders") as pool, pool.acquire() as seen:
        assert seen == ("mine", True, "shardpool-orders-dial")


def test_outgrowing_max_size_without_a_cap_is_logged_once(rig, caplog):
    for actor in rig.start(4, max_size=1):
        actor.use()
    rig.finish()
    assert caplog.text.count("limit per thread") == 1
