"""What is wrong with one connection is often wrong with the others."""

import pytest

from shardpool import adapters
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Fault
from tests.support.threads import PATIENCE, eventually


def fail_once(actor):
    conn = (lease := actor.acquire()).conn
    actor.exit(lease, Fault())
    return conn


def fail_a_check(rig, actor, error, seconds):
    gate = rig.backend.hang("recycle")
    waiting = actor.start_acquire()
    gate.reached()
    advance_clock(seconds)
    gate.open(error)
    return waiting.result(PATIENCE)


def test_an_unanswered_ping_retires_the_idle_connections_of_every_shard(rig):
    a, b = rig.start(2, hooks=CHECKS)
    held = b.acquire()
    idle = a.use(3) + b.use(2)

    lease = fail_a_check(rig, a, TimeoutError(), 1)

    assert lease.conn not in idle
    a.release(lease)
    conn = held.conn
    b.release(held)
    assert b.use() == [conn]
    eventually(lambda: all(conn.closed for conn in idle))
    rig.expect(recycle_failures=1)


def test_a_ping_that_is_refused_says_nothing_of_the_others(rig):
    a = rig.start(hooks=CHECKS)
    older, _ = a.use(2)
    lease = fail_a_check(rig, a, ConnectionError(), 1)
    assert lease.conn is older
    a.release(lease)


def test_an_outdated_connection_takes_its_siblings_with_it(rig, caplog):
    a, b = rig.start(2)
    rig.backend.vouches, rig.backend.outdates = True, "all"
    in_flight = b.acquire()
    old = [in_flight.conn, *a.use(2), *b.use()]

    fail_once(a)
    new = a.use()
    b.exit(in_flight, Fault())

    assert not set(old) & {*new, *b.use()}
    assert a.use() == new
    rig.expect(outdated=1)
    assert [finding.code for finding in rig.pool.diagnose()] == ["failover"]
    assert caplog.text.count("out of date") == 1


def test_one_that_is_alone_in_it_goes_alone(rig):
    a = rig.start()
    rig.backend.vouches, rig.backend.outdates = True, "connection"
    older, newer = a.use(2)
    assert fail_once(a) is newer
    assert (a.use(), newer.closed) == ([older], True)


def test_replacements_that_do_not_help_are_tried_ever_more_rarely(rig, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.FIRST_REST", 10)
    a = rig.start()
    rig.backend.vouches, rig.backend.outdates = True, "all"
    retirements = []
    for pause in (0, 10, 10, 10, 20, 10, 61):
        advance_clock(pause)
        for _ in range(5):
            fail_once(a)
        retirements.append(rig.pool.metrics().outdated)
    assert retirements == [1, 2, 2, 3, 3, 4, 5]


def test_a_second_failover_soon_after_a_cured_one_is_not_ignored(rig):
    a = rig.start()
    rig.backend.vouches, rig.backend.outdates = True, "all"
    for _ in range(2):
        a.use()
        assert fail_once(a).closed


def test_reset_can_report_an_error_that_the_borrower_caught(rig):
    a = rig.start(hooks=CHECKS)
    older, newer = (leases := [a.acquire(), a.acquire()])[0].conn, leases[1].conn
    a.release(leases[0])
    rig.backend.outdates = "all"
    rig.backend.fail("reset")
    a.release(leases[1])
    assert not {older, newer} & set(a.use())
    rig.expect(reset_failures=0, outdated=1)


@pytest.mark.kinds("threads")
def test_an_adapter_can_report_an_error_and_keep_the_lease(rig):
    a = rig.start()
    rig.backend.outdates = "all"
    conn = (lease := a.acquire()).conn
    adapters.report_error(lease, Fault())
    assert not conn.closed
    a.release(lease)
    assert conn.closed
    adapters.report_error(lease, Fault())
    rig.expect(outdated=1)
