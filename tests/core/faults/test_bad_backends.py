"""A backend that goes silent, raises, restarts or refuses costs only the calls that meet it."""

import time
from contextlib import suppress

import pytest

from shardpool import PoolTimeout, Reservoir
from shardpool._engine import advance_clock
from tests.core.faults.checks import (
    OFTEN,
    assert_full_capacity,
    assert_reaper_lives,
    cap,
    cappable,
    movable,
    on_loops,
)
from tests.support.backend import CHECKS, MOVES, Fault
from tests.support.rig import MOVABLE
from tests.support.scripts import done, play, visit
from tests.support.threads import PATIENCE, eventually

TIMEOUT = 0.03
LEEWAY = 0.1


def times_out_on_time(rig, actor, phase):
    """A busy machine can make any one attempt late, or slow to reach `phase`, so callers retry."""

    async def attempt():
        started = time.monotonic()
        with pytest.raises(PoolTimeout) as caught:
            await done(rig.pool.acquire(TIMEOUT))
        return time.monotonic() - started, str(caught.value)

    elapsed, said = play(actor, attempt).result(PATIENCE)
    assert elapsed >= TIMEOUT
    return elapsed <= TIMEOUT + LEEWAY and phase in said


def check_own_call_times_out(rig, actor, phase, silence):
    def attempt():
        actor.use()
        silence()
        on_time = times_out_on_time(rig, actor, phase)
        rig.backend.heal()
        eventually(rig.at_rest)
        return on_time

    eventually(attempt)
    assert_full_capacity(rig, actor)


@cappable
def test_a_caller_whose_dial_meets_silence_times_out_on_time(rig):
    def silence():
        rig.pool.invalidate()
        rig.backend.hang("connect")

    check_own_call_times_out(rig, rig.start(max_size=1), "dialling", silence)


@on_loops  # a sync check cannot be interrupted, and must keep to `time_left` by itself
def test_a_caller_whose_check_meets_silence_times_out_on_time(rig):
    a = rig.start(hooks=CHECKS, max_total=1)
    check_own_call_times_out(rig, a, "checking", lambda: rig.backend.hang("recycle"))


@cappable
def test_a_caller_who_needs_the_place_of_a_silent_close_times_out_on_time(rig):
    def silence():
        rig.backend.fail("recycle")
        rig.backend.hang("disconnect")

    check_own_call_times_out(rig, rig.start(hooks=CHECKS, max_total=1), "max_total=1", silence)


@cappable
@pytest.mark.parametrize("hook", ["connect", *CHECKS, "disconnect"])
def test_a_silent_call_holds_up_only_its_own_caller_and_place(rig, hook):
    async def meet_every_hook():
        for _ in range(2):
            await visit(rig.pool, rig.backend, timeout=None)
        await done((await done(rig.pool.acquire(None))).discard())

    a, b = rig.start(2, hooks=CHECKS, max_total=2, reap_interval=OFTEN)
    lease = b.acquire()
    silence = rig.backend.hang(hook)
    stuck = play(a, meet_every_hook)
    silence.reached()

    eventually(lambda: times_out_on_time(rig, b, "max_total=2 reached"))
    if hook != "connect":  # or the dialler would rightly take what comes free
        b.release(lease)
        assert_reaper_lives(rig, b)
        lease = b.acquire()

    silence.open()
    stuck.result(PATIENCE)
    b.release(lease)
    assert_full_capacity(rig, a)


@cappable
@pytest.mark.parametrize("hook", ["connect", "disconnect"])
def test_the_reaper_goes_on_when_its_own_call_meets_silence(rig, hook):
    a = rig.start(max_size=3, min_idle=1, reap_interval=OFTEN)
    lease = a.acquire()
    rig.expect(idle=1)
    silence = rig.backend.hang(hook)
    advance_clock(601)
    silence.reached()

    a.release(lease)
    assert_reaper_lives(rig, a)

    silence.open()
    assert_full_capacity(rig, a)


@cappable
def test_after_a_restart_a_caller_does_not_pause_between_dead_connections(rig):
    a = rig.start(hooks=CHECKS, max_size=20)
    dead = a.use(20)
    rig.backend.fail("recycle", 20)
    closes = rig.backend.hang("disconnect", 20)

    [conn] = a.use()

    assert conn not in dead
    closes.reached(20)
    rig.expect(recycle_failures=20, closed=0, waits=0)
    closes.open()
    assert_full_capacity(rig, a)


def check_recovery(rig, hook):
    places, faults = 2, 7
    parks = {"reservoir": Reservoir(places)} if rig.kind in MOVABLE and hook in MOVES else {}
    a = rig.start(hooks=CHECKS, reap_interval=OFTEN, **cap(rig, places), **parks)
    if hook == "survives":
        rig.backend.vouches = Fault()
    else:
        rig.backend.fail(hook, faults)

    for _ in range(faults):
        for end in (a.exit, a.release, lambda lease: a.exit(lease, ValueError())):
            with suppress(Fault):
                end(a.acquire())

    assert hook == "survives" or rig.backend.calls[hook] >= faults
    assert_full_capacity(rig, a)
    if parks:
        rig.expect(parked=places)
    assert_reaper_lives(rig, a)


@pytest.mark.parametrize("hook", ["connect", *CHECKS, "survives", "disconnect"])
def test_a_method_that_raises_more_often_than_the_cap_costs_no_place(rig, hook):
    check_recovery(rig, hook)


@pytest.mark.kinds("hooked-threads", "loops")
@pytest.mark.parametrize("hook", MOVES)
def test_a_move_that_fails_more_often_than_the_cap_costs_no_place_or_slot(rig, hook):
    check_recovery(rig, hook)


@cappable
@pytest.mark.parametrize("limit", ["max_total", "max_connecting"])
def test_a_refused_login_reaches_everyone_in_the_line_as_the_drivers_error(rig, limit):
    first, *others = rig.start(5, max_size=1, min_idle=1, **{limit: 1})
    login = rig.backend.hang("connect", 5)
    calls = [first.start(rig.pool.warm)]
    login.reached()
    calls += [rig.queue(actor, None) for actor in others]

    login.open(error := Fault("wrong password"))

    assert [call.exception(PATIENCE) for call in calls] == [error] * 5
    rig.expect(connect_failures=5, timeouts=0)
    assert_full_capacity(rig, first)


@movable
def test_a_caller_that_relied_on_anothers_dial_dials_afresh_when_that_fails(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.waiter.PATIENCE", 100)
    a, b = rig.start(2, max_total=2, acquire_timeout=None)
    lease = a.acquire()
    dial = rig.backend.hang("connect")
    overtaken = b.start_acquire()
    dial.reached()
    a.release(lease)
    held = overtaken.result(PATIENCE)
    heir = (b if rig.awaiting else a).start_acquire()
    rig.expect(pending=1, waiting=0)

    dial.open(Fault())

    second = heir.result(PATIENCE)
    rig.expect(created=2, connect_failures=1)
    for lease in (held, second):
        b.release(lease)
