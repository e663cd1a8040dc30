"""`on_event`: what it is told, where it runs, and that it can harm nothing."""

import threading

import pytest

from shardpool import Event, Pool, PoolTimeout, TooManyWaiters
from shardpool._core import lock
from shardpool._engine import advance_clock
from tests.core.faults.checks import assert_full_capacity, cappable
from tests.support.backend import CHECKS, Backend, Down, Fault, make_manager
from tests.support.threads import PATIENCE, eventually


class Heard(list):
    def __call__(self, event):
        self.append((event, threading.current_thread(), threading.get_ident() in lock.locking()))

    def of(self, kind):
        return [event for event, *_ in self.copy() if event.kind == kind]

    def reasons(self):
        return [event.reason for event in self.of("closed")]


@pytest.fixture
def heard():
    yield (heard := Heard())
    assert not [event for event, _, under_lock in heard if under_lock]


def test_a_connection_is_announced_before_its_first_use_and_a_hit_is_not(rig, heard):
    a = rig.start(hooks=CHECKS, on_event=heard, name="db")
    for _ in range(3):
        a.use()
        assert [(event.kind, event.pool) for event, *_ in heard] == [("opened", "db")]
    advance_clock(50)
    assert a.do(rig.pool.close)
    [closed] = heard.of("closed")
    assert (closed.reason, closed.seconds >= 50) == ("pool_closed", True)


def fail_at(hook):
    return lambda rig, a: (rig.backend.fail(hook), a.use())


@pytest.mark.parametrize(
    ("reason", "options", "cause"),
    [
        ("expired_by_uses", {"max_uses": 2}, lambda rig, a: a.use()),
        ("expired_by_age", {"max_lifetime": 50}, lambda rig, a: (advance_clock(51), a.use())),
        ("expired_by_idleness", {"idle_timeout": 50}, lambda rig, a: (advance_clock(51), a.use())),
        ("invalidated", {}, lambda rig, a: (rig.pool.invalidate(), a.use())),
        ("poisoned", {}, lambda rig, a: a.exit(a.acquire(), Fault())),
        ("discarded", {}, lambda rig, a: a.discard(a.acquire())),
        ("recycle_failed", {}, fail_at("recycle")),
        ("reset_failed", {}, fail_at("reset")),
    ],
)
def test_a_close_says_why(rig, heard, reason, options, cause):
    a = rig.start(hooks=CHECKS, on_event=heard, **options)
    a.use()
    cause(rig, a)
    eventually(lambda: heard.reasons() == [reason])


@pytest.mark.kinds("bound-threads", "bound-loops")
def test_a_connection_that_ends_with_its_owner_says_so(rig, heard):
    a = rig.start(on_event=heard)
    a.use()
    a.end()
    eventually(lambda: heard.reasons() == ["cannot_move"])


def test_an_outage_is_announced_once_at_each_end(rig, heard):
    a = rig.start(on_event=heard, retry_for=100)
    a.discard(a.acquire())
    rig.backend.outage = Down
    waiter = a.start_acquire(100)
    eventually(lambda: len(heard.of("dial_failed")) >= 2)
    advance_clock(20)
    rig.backend.outage = None
    a.release(waiter.result(PATIENCE))
    eventually(lambda: heard.of("backend_up"))
    [down], [up] = heard.of("backend_down"), heard.of("backend_up")
    assert (down.reason, type(down.error), up.seconds >= 20) == ("failing", Down, True)
    assert len(heard.of("dial_failed")) == rig.pool.metrics().connect_failures


@cappable
def test_waits_and_refusals_are_announced_on_the_callers_thread(rig, heard):
    a, b, c, d = rig.start(4, on_event=heard, max_total=1, max_waiters=2, acquire_timeout=100)
    lease = a.acquire()
    first, second = rig.queue(b), rig.queue(c)  # the second finds the pool saturated
    with pytest.raises(TooManyWaiters):
        d.acquire()
    advance_clock(20)
    a.release(lease)
    b.release(first.result(PATIENCE))
    lease = second.result(PATIENCE)
    with pytest.raises(PoolTimeout) as timeout:
        a.acquire(0.01)
    c.release(lease)
    told = [(e.kind, thread) for e, thread, _ in heard if e.kind not in ("opened", "closed")]
    assert told == [
        ("rejected", d.thread),
        ("waited", b.thread),
        ("waited", c.thread),
        ("timed_out", a.thread),
    ]
    assert all(event.seconds >= 20 for event in heard.of("waited"))
    assert heard.of("timed_out")[0].error is timeout.value


@pytest.mark.parametrize("error", [Fault, SystemExit])
def test_its_errors_are_logged_and_harm_nothing(rig, error, caplog):
    def broken(event):
        rig.pool.metrics()
        raise error

    a = rig.start(on_event=broken, max_size=1)
    rig.backend.fail("connect", error=Down())
    with pytest.raises(Down):
        a.acquire()
    lease = a.acquire()
    with pytest.raises(PoolTimeout):
        a.acquire(0)
    a.discard(lease)
    assert_full_capacity(rig, a)
    assert f"on_event raised {error.__name__}" in caplog.text


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_what_a_signal_handler_raises_in_it_reaches_the_main_thread(error):
    def interrupted(event):
        if event.kind == "timed_out":
            raise error

    with Pool(make_manager(Backend()), max_total=1, on_event=interrupted) as pool, pool.acquire():
        with pytest.raises(error):
            pool.acquire(0)


@pytest.mark.kinds("bound-loops")
def test_a_close_that_a_finalizer_ends_inside_the_lock_is_announced_after_it(rig, heard):
    a = rig.start(on_event=heard)
    gate, lease = rig.backend.hang("disconnect"), a.acquire()
    a.start_end(lease, "discard")
    gate.reached()
    [job] = a.do(lambda: list(rig.pool._shard().running))
    a.do(rig.pool._runner.state.lock.run, job.close)
    assert heard.reasons() == ["discarded"]


async def awaited(event):
    pass


@pytest.mark.parametrize("value", ["log", awaited])
def test_only_a_plain_function_is_accepted(value):
    with pytest.raises(TypeError, match="on_event"):
        Pool(make_manager(Backend()), on_event=value)


def test_an_event_does_not_show_its_errors_text():
    event = Event("dial_failed", "db", 0.25, error=OSError("password=hunter2"))
    assert str(event) == "Event('dial_failed', pool='db', seconds=0.250, error=OSError)"
