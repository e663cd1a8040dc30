"""A transition that lost a race, or that is repeated after an interruption, changes nothing."""

import pytest

from shardpool._core.state import PoolState
from tests.support.threads import PATIENCE

pytestmark = pytest.mark.kinds("threads", "loops")


@pytest.fixture
def calls_to(monkeypatch):
    """Records the arguments of a transition, so that a test can make it again."""

    def record(name):
        transition, calls = getattr(PoolState, name), []

        def recorded(state, *args):
            calls.append(args)
            return transition(state, *args)

        monkeypatch.setattr(PoolState, name, recorded)
        return calls

    return record


def test_a_deadline_or_a_departure_after_the_grant_leaves_the_lease_alone(rig, calls_to):
    requests = calls_to("request")
    a = rig.start(max_total=1)
    lease = a.acquire()
    [waiter], state = requests[0], rig.pool._runner.state
    state.look_again(waiter)
    state.give_up(waiter)
    assert lease.conn is rig.backend.conns[0]
    rig.expect(timeouts=0, live=1, idle=0)
    a.release(lease)


def test_a_waiter_that_still_has_patience_keeps_waiting(rig):
    a, b = rig.start(2, max_total=1)
    lease = a.acquire()
    waiting = rig.queue(b)
    state = rig.pool._runner.state
    state.look_again(state.lock.run(state.queue.first))
    a.release(lease)
    b.release(waiting.result(PATIENCE))
    rig.expect(timeouts=0)


def test_an_ended_lease_cannot_return_or_give_away_its_old_connection(rig):
    a = rig.start(max_total=1)
    ended = a.acquire()
    a.release(ended)
    lease, state = a.acquire(), rig.pool._runner.state
    assert state.put_back(ended) is False
    assert state.give_away(ended, True) is False
    rig.expect(live=1, idle=0, taken=0, leaked=0)
    a.release(lease)


def test_a_dial_fails_once(rig, calls_to):
    failures = calls_to("dial_failed")
    a = rig.start(max_total=1)
    rig.backend.fail("connect")
    assert a.start_acquire().exception(PATIENCE)
    lease, state = a.acquire(), rig.pool._runner.state
    assert state.dial_failed(*failures[0]) is False
    assert state.limiter.in_use == 1
    rig.expect(connect_failures=1)
    a.release(lease)


def test_a_connection_is_counted_as_closed_once(rig, calls_to):
    closes = calls_to("disconnected")
    a = rig.start(max_total=1)
    a.discard(a.acquire())
    lease, state = a.acquire(), rig.pool._runner.state
    state.disconnected(*closes[0])
    assert state.limiter.in_use == 1
    rig.expect(closed=1, live=1)
    a.release(lease)
