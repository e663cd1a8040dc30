"""A backend at its limit of connections."""

import pytest

from shardpool import Manager, PoolTimeout
from shardpool._core.backend import FULL_FOR
from shardpool._engine import advance_clock
from tests.core.faults.checks import cappable, movable, results
from tests.support.backend import Down
from tests.support.scripts import play, visit
from tests.support.threads import PATIENCE, eventually

WORDINGS = [
    "FATAL:  sorry, too many clients already",
    "FATAL:  remaining connection slots are reserved for roles with the SUPERUSER attribute",
    'FATAL:  too many connections for role "app"',
    'FATAL:  too many connections for database "shop"',
    "ERROR:  no more connections allowed (max_client_conn)",
    "(1040, 'Too many connections')",
    "(1226, \"User 'app' has exceeded the 'max_user_connections' resource\")",
    "max number of clients reached",
]


@pytest.mark.parametrize("text", WORDINGS)
def test_the_wordings(text):
    assert Manager.backend_full(None, Exception(text))
    assert not Manager.backend_full(None, Exception("Connection refused"))


@movable
def test_callers_share_what_it_admits(rig):
    async def work():
        for _ in range(10):
            await visit(rig.pool, rig.backend, 0.002)

    actors = rig.start(8, retry_for=0)
    rig.backend.admits = 2
    lease = actors[0].acquire()
    other = actors[1].acquire()
    working = [play(actor, work) for actor in actors[2:]]
    rig.expect(backend="full", pending=6)
    actors[0].release(lease)
    actors[1].release(other)
    results(working)
    rig.expect(timeouts=0, outages=0)
    assert "backend-full" in [finding.code for finding in rig.pool.diagnose()]


@pytest.mark.kinds("bound-loops")
def test_a_loop_gets_the_place_of_another_loops_connection(rig):
    a, b = rig.start(2)
    rig.backend.admits = 1
    [first] = a.use()
    b.use()
    assert first.closed


def test_a_pool_with_no_connection_waits_past_retry_for(rig):
    a = rig.start(retry_for=0, acquire_timeout=None)
    rig.backend.admits = 0
    waiting = a.start_acquire()
    for count in (2, 4):
        eventually(lambda count=count: rig.pool.metrics().refused_as_full >= count)
        advance_clock(6)
    rig.backend.admits = 1
    a.release(waiting.result(PATIENCE))


@movable
def test_at_the_deadline_the_error_says_whether_there_was_anything_to_wait_for(rig):
    def times_out(actor):
        refused = rig.pool.metrics().refused_as_full
        waiting = actor.start_acquire(8)
        eventually(lambda: rig.pool.metrics().refused_as_full >= refused + 2)
        advance_clock(8)
        return waiting.exception(PATIENCE)

    a, b = rig.start(2)
    rig.backend.admits = 0
    assert type(times_out(b)) is Down
    rig.backend.admits = 1
    lease = a.acquire()
    error = times_out(b)
    assert (type(error), type(error.__cause__)) == (PoolTimeout, Down)
    a.release(lease)


def test_it_is_asked_for_one_more_at_a_time(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.HUNG", 100)
    first, *others = actors = rig.start(5)
    rig.backend.admits = 0
    waiting = [first.start_acquire()]
    rig.expect(backend="full")
    gate = rig.backend.go_silent()
    gate.reached()
    waiting += [rig.queue(actor) for actor in others]
    advance_clock(1)
    rig.pool.invalidate()  # any transition would start a dial that was due
    assert rig.backend.peak_dials == 1
    gate.open()
    for actor, lease in zip(actors, results(waiting), strict=True):
        actor.release(lease)
    assert rig.backend.peak_dials == 1


@movable
def test_idle_connections_are_given_up_until_it_has_room(rig):
    a, b = rig.start(2, min_idle=1, reap_interval=0.01)
    rig.backend.admits = 1
    a.use()
    b.use()
    rig.expect(backend="full")
    advance_clock(1.1)
    rig.expect(live=0)

    advance_clock(FULL_FOR)
    rig.backend.admits = None
    rig.expect(backend="healthy", idle=2)
    eventually(lambda: rig.pool._runner.state.flags.idle_timeout == 600)


@cappable
def test_a_busy_pool_gives_up_one_connection_now_and_then(rig):
    a, b = rig.start(2, acquire_timeout=None)
    rig.backend.admits = 1
    conn = (lease := a.acquire()).conn
    waiting = b.start_acquire()

    def turn_is_over():
        refused = rig.pool.metrics().refused_as_full
        advance_clock(1)
        eventually(lambda: rig.pool.metrics().refused_as_full > refused)
        return lease._connection.retired_as

    eventually(turn_is_over)
    a.release(lease)
    assert waiting.result(PATIENCE).conn is not conn
    b.release(waiting.result())


def test_a_dial_that_is_cut_off_among_refusals_is_another_refusal(rig):
    a = rig.start(retry_for=0)
    rig.backend.plan("connect", [Down(WORDINGS[-1]), Down("Connection reset by peer")])
    a.use()
    rig.expect(outages=0, connect_failures=2)
