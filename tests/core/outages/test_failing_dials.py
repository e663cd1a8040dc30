"""Dials that fail: who waits, who gets the error, and how often the backend is asked."""

import logging
from itertools import pairwise

import pytest

from shardpool import PoolTimeout, TooManyWaiters, adapters
from shardpool._core.backend import KEEPS_FAILING
from shardpool._engine import advance_clock
from tests.core.faults.checks import assert_full_capacity, cappable, movable, results
from tests.support.backend import CHECKS, Down, Fault
from tests.support.threads import PATIENCE, eventually

LONG = 100  # seconds that pass only when a test moves the clock


def go_down(rig, actor, error=Down):
    """Let the backend work, and then lose it and its connections."""
    actor.discard(actor.acquire())
    rig.backend.outage = error


def more_dials(rig, count):
    failures = rig.pool.metrics().connect_failures
    eventually(lambda: rig.pool.metrics().connect_failures >= failures + count)


def logged(caplog):
    """An earlier test's pool may still have something to say."""
    return [record for record in caplog.records if record.args[:1] == ("db",)]


def errors(futures):
    return [future.exception(PATIENCE) for future in futures]


@movable
@pytest.mark.parametrize("error", [Fault, Down])
def test_a_caller_whose_dial_fails_gets_another_shards_idle_connection(rig, error):
    a, b = rig.start(2, retry_for=0)
    conns = a.use()
    rig.backend.outage = error
    assert b.use() == conns
    rig.expect(stolen=1)
    eventually(lambda: rig.pool.metrics().connect_failures)  # probes may add to them


@movable
@pytest.mark.parametrize("error", [Fault, Down])
def test_a_caller_whose_dial_fails_gets_a_connection_that_comes_back(rig, error):
    a, b = rig.start(2, retry_for=0, max_size=1)
    conn = (lease := a.acquire()).conn
    rig.backend.outage = error
    waiting = b.start_acquire()
    eventually(lambda: rig.pool.metrics().connect_failures)
    rig.expect(pending=1)
    a.release(lease)
    assert waiting.result(PATIENCE).conn is conn
    b.release(waiting.result())


@movable
def test_one_failed_dial_does_not_leave_a_caller_waiting_for_a_long_lease(rig):
    a, b = rig.start(2, acquire_timeout=None)
    lease = a.acquire()
    rig.backend.fail("connect")
    b.use()
    a.release(lease)


def test_a_flaky_backend_is_one_outage_in_the_log(rig, caplog):
    a = rig.start(max_uses=1, name="db")
    rig.backend.plan("connect", [None, Down()] * 20)
    for _ in range(20):
        a.use()
    rig.expect(outages=1, connect_failures=19)
    assert len(logged(caplog)) <= 2


@pytest.mark.kinds("threads")
def test_probing_outlives_the_threads_that_called(rig):
    a = rig.start(retry_for=0)
    go_down(rig, a)
    with pytest.raises(Down):
        a.acquire()
    a.end()
    more_dials(rig, 2)
    rig.backend.outage = None
    rig.expect(backend="healthy", idle=1)


@pytest.mark.kinds("bound-threads")
def test_an_outage_that_ended_unseen_does_not_shorten_the_next(rig):
    a = rig.start(retry_for=LONG)
    go_down(rig, a)
    waiting = a.start_acquire(LONG / 2)
    more_dials(rig, 2)
    advance_clock(LONG / 2)
    assert waiting.exception(PATIENCE)
    advance_clock(2 * LONG)
    rig.backend.outage = None
    rig.backend.fail("connect", error=Down())
    a.use()


@movable
def test_a_lease_that_never_comes_back_does_not_keep_callers_waiting(rig):
    a, b = rig.start(2, acquire_timeout=None)
    lease = a.acquire()
    rig.backend.outage = Fault
    waiting = b.start_acquire()
    more_dials(rig, 2)
    advance_clock(6)
    assert type(waiting.exception(PATIENCE)) is Fault
    a.release(lease)


@movable
def test_a_caller_who_waited_for_a_working_connection_gets_a_timeout(rig):
    a, b = rig.start(2)
    lease = a.acquire()
    rig.backend.outage = Fault
    waiting = b.start_acquire(3)
    more_dials(rig, 2)
    advance_clock(3)
    error = waiting.exception(PATIENCE)
    assert (type(error), type(error.__cause__)) == (PoolTimeout, Fault)
    a.release(lease)


@movable
def test_leases_are_not_waited_for_once_their_siblings_have_died(rig):
    a, b = rig.start(2, hooks=CHECKS, retry_for=0, acquire_timeout=None)
    lease = a.acquire()
    b.use()
    rig.backend.fail("recycle")
    rig.backend.outage = Down
    with pytest.raises(Down):
        b.acquire()
    rig.expect(connect_failures=1)
    a.release(lease)


@pytest.mark.kinds("threads", "bound-threads")
def test_a_thread_does_not_wait_for_what_it_holds_itself(rig):
    a = rig.start(acquire_timeout=None)
    lease = a.acquire()
    rig.backend.fail("connect")
    with pytest.raises(Fault):
        a.acquire()
    a.release(lease)


@movable
def test_a_refusal_that_outruns_a_success_fails_nobody(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.SLOW", LONG)
    monkeypatch.setattr("shardpool._core.waiter.PATIENCE", LONG)
    a, b = rig.start(2, acquire_timeout=None)
    slow = rig.backend.hang("connect")
    first = a.start_acquire()
    slow.reached()
    rig.backend.outage = Fault
    second = b.start_acquire()
    rig.expect(connect_failures=1)
    slow.open()
    a.release(first.result(PATIENCE))
    b.release(second.result(PATIENCE))


def test_a_short_outage_fails_nobody_and_is_logged_twice(rig, caplog):
    actors = rig.start(4, retry_for=LONG, name="db")
    go_down(rig, actors[0])
    waiting = [actor.start_acquire() for actor in actors]
    more_dials(rig, KEEPS_FAILING + 4)
    rig.expect(backend="failing", pending=4)

    rig.backend.outage = None

    for actor, lease in zip(actors, results(waiting), strict=True):
        actor.release(lease)
    rig.expect(backend="healthy", outages=1, timeouts=0)
    assert rig.pool.metrics().retries >= KEEPS_FAILING
    eventually(lambda: len(logged(caplog)) >= 2)
    start, end = logged(caplog)
    assert (start.levelno, start.message) == (
        logging.WARNING,
        "pool 'db': dials are failing (Down)",
    )
    assert end.message.startswith("pool 'db': the backend is back, after ")


def test_past_retry_for_every_caller_gets_the_next_dials_error(rig):
    actors = rig.start(6, retry_for=LONG, acquire_timeout=None)
    go_down(rig, actors[0])
    waiting = [actor.start_acquire() for actor in actors]
    more_dials(rig, KEEPS_FAILING + 6)
    advance_clock(LONG)

    raised = errors(waiting) + errors([actor.start_acquire() for actor in actors])

    assert {(type(error), str(error)) for error in raised} == {(Down, "refused")}
    assert len(set(map(id, raised))) == len(raised)
    rig.expect(timeouts=0)
    rig.backend.outage = None
    eventually(lambda: not rig.backend.running["connect"])
    actors[0].use()  # and no refusal is left over


@cappable
def test_probing_goes_on_with_no_callers(rig):
    a = rig.start(retry_for=0)
    go_down(rig, a)
    with pytest.raises(Down):
        a.acquire()
    more_dials(rig, 2)
    rig.backend.outage = None
    rig.expect(backend="healthy", idle=1)


def test_a_caller_whose_time_ends_in_an_outage_gets_the_drivers_error(rig):
    a = rig.start(retry_for=None)
    go_down(rig, a)
    waiting = a.start_acquire(LONG)
    more_dials(rig, KEEPS_FAILING + 1)
    advance_clock(LONG)
    assert type(waiting.exception(PATIENCE)) is Down


@pytest.mark.parametrize(
    ("error", "worked", "retry_for"), [(Fault, True, 5), (Down, False, 5), (Down, True, 0)]
)
def test_a_wrong_password_or_address_fails_on_the_first_dial(rig, error, worked, retry_for):
    a = rig.start(retry_for=retry_for)
    if worked:
        go_down(rig, a)
    rig.backend.fail("connect", error=(raised := error()))
    assert a.start_acquire().exception(PATIENCE) is raised


@pytest.mark.parametrize("error", [Fault, Down])
def test_failing_dials_are_paced_with_jitter_however_many_call(rig, error):
    actors = rig.start(8, retry_for=0, max_waiters=0)
    go_down(rig, actors[0], error)
    while rig.pool.metrics().connect_failures < KEEPS_FAILING:
        errors([actors[0].start_acquire()])
    starts = []
    backend = rig.pool._runner.state.backend
    started = backend.dial_started
    backend.dial_started = lambda dial: (started(dial), starts.append(dial.started))

    while len(starts) < 6:
        raised = errors([actor.start_acquire() for actor in actors])
        assert set(map(type, raised)) == {error}

    pauses = [later - earlier for earlier, later in pairwise(starts)]
    assert min(pauses) >= 0.1
    assert max(pauses) - min(pauses) > 0.001


@cappable
def test_the_end_of_an_outage_lets_the_crowd_in_by_degrees(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.RAMP", LONG)
    actors = rig.start(8, retry_for=LONG, max_total=8)
    go_down(rig, actors[0])
    waiting = [actor.start_acquire() for actor in actors]
    more_dials(rig, KEEPS_FAILING + 8)
    monkeypatch.setattr("shardpool._core.backend.PACE", 1)
    rig.expect(waiting=8)
    with rig.backend.lock:
        rig.backend.plan("connect", [None])
        gate = rig.backend.go_silent()
    gate.reached(2)
    rig.expect(created=2, waiting=5)
    gate.open()
    for actor, lease in zip(actors, results(waiting), strict=True):
        actor.release(lease)
    assert_full_capacity(rig, actors[0])


@cappable
def test_the_failure_of_a_dial_from_before_the_recovery_is_old_news(rig):
    a, b = rig.start(2, retry_for=0, max_size=2)
    go_down(rig, a, None)
    old = rig.backend.hang("connect")
    waiting = a.start_acquire()
    old.reached()
    b.discard(b.acquire())
    old.open(Down())
    a.release(waiting.result(PATIENCE))
    rig.expect(backend="healthy", outages=0, connect_failures=1)


def test_max_waiters_holds_in_an_outage(rig):
    a, b = rig.start(2, retry_for=LONG, max_waiters=0)
    go_down(rig, a)
    waiting = a.start_acquire()
    more_dials(rig, KEEPS_FAILING)
    eventually(lambda: type(b.start_acquire(0.01).exception(PATIENCE)) is TooManyWaiters)
    rig.expect(rejected=1)
    rig.backend.outage = None
    a.release(waiting.result(PATIENCE))


@pytest.mark.kinds("threads")
def test_a_caller_who_will_not_queue_gets_the_next_dials_result(rig):
    a = rig.start(retry_for=LONG)
    go_down(rig, a)
    for _ in range(KEEPS_FAILING + 2):
        with pytest.raises(Down):
            adapters.acquire(rig.pool, 0)
    rig.backend.outage = None
    eventually(lambda: not rig.backend.running["connect"])
    adapters.acquire(rig.pool, 0).release()


def test_warm_waits_for_its_turn_to_dial(rig):
    a = rig.start(min_idle=2)
    rig.backend.outage = Fault
    for _ in range(KEEPS_FAILING + 2):
        with pytest.raises(Fault):
            a.do(rig.pool.warm)
    rig.backend.outage = None
    a.do(rig.pool.warm)
    rig.expect(idle=2)


def test_warm_does_not_wait_for_its_turn_past_its_timeout(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.PACE", LONG)
    monkeypatch.setattr("shardpool._core.backend.KEEPS_FAILING", 1)
    a = rig.start(min_idle=1, acquire_timeout=LONG / 2)
    rig.backend.fail("connect")
    with pytest.raises(Fault):
        a.do(rig.pool.warm)
    warming = a.start(rig.pool.warm)
    eventually(lambda: (advance_clock(0.25), warming.done())[1])
    assert type(warming.exception()) is PoolTimeout


@pytest.mark.kinds("threads")
def test_a_caller_who_will_not_queue_waits_for_the_pace_however_long(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.PACE", LONG)
    a = rig.start()
    rig.backend.outage = Fault
    for _ in range(KEEPS_FAILING):
        errors([a.start_acquire()])
    rig.backend.outage = None
    waiting = a.start(adapters.acquire, rig.pool, 0)
    rig.expect(waiting=1)
    advance_clock(2)
    state = rig.pool._runner.state
    state.look_again(state.lock.run(state.queue.first))
    advance_clock(2 * LONG)
    waiting.result(PATIENCE).release()


@movable
def test_another_callers_slow_dial_delays_an_error_only_briefly(rig):
    a, b = rig.start(2, acquire_timeout=None)
    slow = rig.backend.hang("connect")
    first = a.start_acquire()
    slow.reached()
    rig.backend.outage = Fault
    with pytest.raises(Fault):
        b.acquire()
    slow.open()
    a.release(first.result(PATIENCE))


def test_an_error_that_cannot_be_copied_is_shared_as_it_is(rig):
    class Odd(Down):
        def __init__(self, text, *, code=None):
            super().__init__(text, code)

    a = rig.start(retry_for=None)
    go_down(rig, a, Odd)
    waiting = a.start_acquire(LONG)
    more_dials(rig, KEEPS_FAILING + 1)
    advance_clock(LONG)
    assert type(waiting.exception(PATIENCE)) is Odd


@cappable
def test_min_total_is_open_again_soon_after_an_outage(rig):
    a = rig.start(min_total=8, reap_interval=LONG)
    a.use()
    rig.expect(idle=8)
    rig.backend.outage = Down
    rig.pool.invalidate()
    a.start_acquire(0).exception(PATIENCE)
    rig.pool._runner.state.maintain()
    more_dials(rig, KEEPS_FAILING)
    rig.backend.outage = None
    rig.expect(idle=8, backend="healthy")
