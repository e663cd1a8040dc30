"""A waiter's fate changes just as a returner, without the lock, is handing it a connection."""

from collections import deque
from types import SimpleNamespace

import pytest

from shardpool import PoolClosed
from shardpool._engine import advance_clock, now
from shardpool._pools.blocking import ThreadBell
from shardpool._state import relay as relay_module
from tests.support.backend import Gate
from tests.support.threads import PATIENCE, eventually

pytestmark = pytest.mark.kinds("threads")
at_each_stop = pytest.mark.parametrize(
    "paused", ["after the pop", "before the answer"], indirect=True
)


@pytest.fixture
def paused(request, rig, monkeypatch):
    """The returner has taken the waiter out of the line, and has not yet answered it."""
    first, returner, waiter = rig.start(3, max_total=1, acquire_timeout=100)
    relay, lease = rig.pool._driver.core.relay, first.acquire()
    turn = rig.queue(returner)
    waiting = waiter.start_acquire()
    eventually(lambda: relay.tickets)
    first.release(lease)
    lease = turn.result(PATIENCE)

    gate, conn, [ticket] = Gate(), lease.conn, relay.tickets

    class Pausing(deque):
        def popleft(self):
            popped = super().popleft()
            gate.block()
            return popped

    if request.param == "after the pop":
        relay.tickets = Pausing(relay.tickets)
    else:
        monkeypatch.setattr(relay_module, "now", lambda: gate.block() or now())
    releasing = returner.start_end(lease)
    gate.reached()

    def resume():
        gate.open()
        releasing.result(PATIENCE)

    yield SimpleNamespace(
        waiter=waiter, waiting=waiting, conn=conn, wake=ticket.bell.ring, resume=resume
    )
    gate.open()


@at_each_stop
def test_a_deadline_that_passes_meanwhile_does_not_cost_the_connection(rig, paused, monkeypatch):
    naps, wait = [], ThreadBell.wait

    def noted(bell, seconds):
        naps.append(seconds)
        wait(bell, seconds)

    monkeypatch.setattr(ThreadBell, "wait", noted)
    advance_clock(101)
    paused.wake()
    eventually(lambda: any(seconds < 1 for seconds in naps))
    paused.resume()
    lease = paused.waiting.result(PATIENCE)
    assert lease.conn is paused.conn
    paused.waiter.release(lease)
    rig.expect(timeouts=0, idle=1)


@at_each_stop
def test_a_waiter_that_is_interrupted_meanwhile_passes_the_connection_on(rig, paused, monkeypatch):
    def interrupt(bell, seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ThreadBell, "wait", interrupt)
        paused.wake()
        assert isinstance(paused.waiting.exception(PATIENCE), KeyboardInterrupt)
    paused.resume()
    assert rig.actor().use() == [paused.conn]
    rig.expect(created=1, idle=1, leaked=0)


@at_each_stop
def test_a_close_meanwhile_refuses_the_waiter_and_closes_the_connection(rig, paused):
    assert not rig.actor().do(rig.pool.close, 0)
    paused.resume()
    with pytest.raises(PoolClosed):
        paused.waiting.result(PATIENCE)
    eventually(lambda: paused.conn.closed)


@pytest.mark.parametrize("paused", ["after the pop"], indirect=True)
def test_a_waiter_that_is_put_back_keeps_its_turn(rig, paused):
    newcomer = rig.actor()
    later = rig.queue(newcomer)
    paused.resume()
    lease = paused.waiting.result(PATIENCE)
    assert not later.done()
    paused.waiter.release(lease)
    newcomer.release(later.result(PATIENCE))
