"""Dials that get no answer."""

import pytest

from shardpool import PoolTimeout
from shardpool._core.backend import FIRST_BURST, MOST_DIALS
from shardpool._engine import advance_clock
from tests.core.faults.checks import assert_full_capacity, cappable, movable, on_loops, results
from tests.support.backend import Down
from tests.support.threads import PATIENCE, eventually


def in_flight(rig):
    return len(rig.pool._runner.state.registry.dials)


@movable
def test_a_caller_whose_dial_hangs_gets_another_shards_idle_connection(rig):
    a, b = rig.start(2, max_size=2 if rig.awaiting else 1)
    conns = a.use()
    rig.backend.go_silent()
    assert b.use() == conns


@cappable
def test_a_waiting_caller_is_served_without_its_hung_dial(rig, caplog):
    a = rig.start()
    a.discard(a.acquire())
    gate = rig.backend.go_silent()
    waiting = a.start_acquire()
    gate.reached()
    advance_clock(1)
    gate.reached(2)
    rig.expect(backend="failing")

    rig.backend.outage = None

    a.release(waiting.result(PATIENCE))
    rig.expect(backend="healthy")
    assert "dials get no answer" in caplog.text


@cappable
def test_a_dial_that_is_only_slow_gets_no_rival(rig):
    a = rig.start()
    gate = rig.backend.go_silent()
    waiting = a.start_acquire()
    gate.reached()
    advance_clock(0.5)
    state = rig.pool._runner.state
    state.look_again(state.lock.run(state.queue.first))
    assert in_flight(rig) == 1
    gate.open()
    a.release(waiting.result(PATIENCE))


@cappable
def test_they_are_paced_and_bounded(rig, monkeypatch):
    def call():
        with pytest.raises(PoolTimeout):
            a.acquire(0)

    a = rig.start(max_size=None)
    rig.backend.go_silent()
    with monkeypatch.context() as patch:
        patch.setattr("shardpool._core.backend.SLOW", 100)
        patch.setattr("shardpool._core.backend.PACE", 100)
        for _ in range(FIRST_BURST + 20):
            call()
        assert in_flight(rig) == FIRST_BURST
    advance_clock(100)
    call()
    call()
    assert in_flight(rig) == FIRST_BURST + 1
    for _ in range(50):
        advance_clock(1e4)
        call()
    assert FIRST_BURST + 1 < in_flight(rig) <= MOST_DIALS
    assert rig.backend.peak_dials <= MOST_DIALS


@pytest.mark.kinds("threads")
def test_the_last_places_are_kept_for_the_recovery(rig):
    a = rig.start(max_total=16)
    rig.backend.go_silent()
    for _ in range(25):
        with pytest.raises(PoolTimeout):
            a.acquire(0)
        advance_clock(0.15)
    assert 8 <= in_flight(rig) < 16
    rig.backend.outage = None
    advance_clock(3)
    a.use()


@on_loops
@pytest.mark.parametrize("limit", ["max_total", "max_size"])
def test_a_task_that_hangs_is_cancelled_for_its_place(rig, limit, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.SLOW", 100)
    a = rig.start(**{limit: 3})
    a.discard(a.acquire())
    gate = rig.backend.go_silent()
    waiting = [a.start_acquire() for _ in range(3)]
    gate.reached(3)
    rig.backend.outage = None
    advance_clock(1)
    for lease in results(waiting):
        a.release(lease)
    assert_full_capacity(rig, a)


@on_loops
def test_a_lone_task_that_hangs_is_given_ever_longer(rig):
    a = rig.start(max_total=1)
    a.discard(a.acquire())
    gate = rig.backend.go_silent()
    waiting = a.start_acquire(None)
    for dials, seconds in (1, 2), (2, 4):
        gate.reached(dials)
        advance_clock(seconds)
    gate.reached(3)
    started = rig.backend.dialled_at
    assert started[3] - started[2] >= 4
    gate.open()
    a.release(waiting.result(PATIENCE))


@on_loops
def test_dials_that_have_all_become_slow_are_left_to_finish(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.SLOW", 100)
    monkeypatch.setattr("shardpool._core.backend.HUNG", 100)
    a = rig.start(max_total=8, acquire_timeout=None)
    a.discard(a.acquire())
    first, rest = rig.backend.hang("connect"), rig.backend.hang("connect", 7)
    waiting = [a.start_acquire() for _ in range(8)]
    rest.reached(7)
    advance_clock(80)
    first.open()
    rig.expect(created=2)
    advance_clock(80)
    a.do(rig.pool._runner.state.settle, a.do(rig.pool._runner.current_shard))
    rest.open()
    for lease in results(waiting):
        a.release(lease)
    assert rig.backend.calls["connect"] == 9


@cappable
def test_after_one_dial_has_timed_out_callers_do_not_wait_for_the_next_to(rig):
    a = rig.start(acquire_timeout=None)
    a.discard(a.acquire())
    first = rig.backend.hang("connect")
    rig.backend.go_silent()
    with pytest.raises(PoolTimeout):
        a.acquire(0)
    first.reached()
    advance_clock(10)
    first.open(Down("timed out"))
    rig.expect(connect_failures=1)
    assert type(a.start_acquire().exception(PATIENCE)) is Down


@cappable
def test_past_retry_for_a_dials_timeout_fails_the_callers_whose_own_hang(rig):
    a, b = rig.start(2, retry_for=0, max_size=1, acquire_timeout=None)
    a.discard(a.acquire())
    first = rig.backend.hang("connect")
    rest = rig.backend.go_silent()
    with pytest.raises(PoolTimeout):
        a.acquire(0)
    first.reached()
    waiting = b.start_acquire()
    rest.reached()
    advance_clock(2)
    eventually(lambda: rig.pool.metrics().backend == "failing")
    first.open(Down("timed out"))
    assert type(waiting.exception(PATIENCE)) is Down
