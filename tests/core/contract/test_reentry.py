"""Calls that a finalizer makes while its thread is inside a pool's lock, and abandoned ones."""

import asyncio
import gc

import pytest

from shardpool import Pool, PoolError, PoolTimeout, Reservoir
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Backend, Fault, make_manager
from tests.support.threads import PATIENCE, eventually, run_script

pytestmark = pytest.mark.kinds("threads", "hooked-threads", "bound-threads")


def inside_lock(rig, actor, call):
    """Make `call` where a collection could, and see that it reaches no manager there."""

    def finalizer():
        before = rig.backend.calls.total()
        result = call()
        assert rig.backend.calls.total() == before
        return result

    return actor.do(rig.pool._runner.state.lock.run, finalizer)


@pytest.mark.parametrize("ending", ["release", "discard", "take"])
def test_a_lease_that_ends_there_is_finished_as_the_lock_is_released(rig, ending):
    a = rig.start(hooks=CHECKS, max_size=1)
    lease = a.acquire()
    conn, conn.holder = lease.conn, None
    inside_lock(rig, a, getattr(lease, ending))
    assert (a.use() == [conn]) == (ending == "release")


def test_a_return_with_no_hook_that_needs_the_lock_waits_for_it(rig):
    a, b = rig.start(2, max_size=1)
    leases = [a.acquire(), b.acquire()]
    waiter = rig.queue(b)
    rig.actor().do(rig.pool.close)
    waiter.exception(PATIENCE)
    for actor, lease in zip((a, b), leases, strict=True):
        lease.conn.holder = None
        inside_lock(rig, actor, lease.release)
    rig.expect(closed=2)


def test_a_lease_that_is_dropped_there_is_reported_afterwards(rig):
    a = rig.start()
    held = a.do(lambda: [rig.pool.acquire()])
    inside_lock(rig, a, held.clear)
    rig.expect(leaked=1)


def test_a_close_there_is_put_off_and_an_acquire_is_refused(rig):
    a = rig.start(hooks=CHECKS)
    [conn] = a.use()
    with pytest.raises(PoolError, match="finalizer"):
        inside_lock(rig, a, rig.pool.acquire)
    assert inside_lock(rig, a, rig.pool.metrics).idle == 1
    assert inside_lock(rig, a, rig.pool.close) is False
    assert conn.closed


@pytest.mark.kinds("threads")
def test_another_pool_that_is_dropped_there_closes_afterwards(rig):
    backend = Backend()
    pools = [Pool(make_manager(backend))]
    pools[0].acquire().release()
    inside_lock(rig, rig.start(), lambda: (pools.clear(), gc.collect()))
    eventually(lambda: (gc.collect(), not backend.open)[1])


def test_a_check_that_fails_after_the_deadline_is_a_timeout(rig):
    a = rig.start(hooks=CHECKS)
    a.use(2)
    gate = rig.backend.hang("recycle")
    caller = a.start_acquire(100)
    gate.reached()
    advance_clock(101)
    gate.open(Fault())
    with pytest.raises(PoolTimeout, match="checking"):
        caller.result(PATIENCE)
    rig.expect(idle=1, closed=1)


@pytest.mark.kinds("loops", "bound-loops")
@pytest.mark.parametrize("hook", CHECKS)
def test_a_coroutine_that_is_closed_inside_a_hook_gives_up_its_place(rig, hook):
    async def request():
        async with rig.pool.acquire(None):
            pass

    async def abandon():
        coroutine = request()
        coroutine.send(None)
        coroutine.close()

    a = rig.start(hooks=CHECKS, max_size=1)
    [conn] = a.use()
    rig.backend.hang(hook)
    a.do(abandon)
    assert a.use() != [conn]


@pytest.mark.kinds("threads", "loops")
def test_a_queued_caller_skips_expired_connections_wherever_they_are(rig):
    a, b, c = rig.start(3, max_total=3, min_idle=1, reservoir=Reservoir(1))
    leases = [a.acquire(), a.acquire(), b.acquire()]
    old = [lease.conn for lease in leases]
    for actor, lease in zip((a, a, b), leases, strict=True):
        actor.release(lease)
    b.end()
    advance_clock(601)
    assert not set(c.use(3)) & set(old)


@pytest.mark.kinds("loops", "bound-loops")
def test_a_job_for_a_loop_that_closed_unnoticed_retires_its_shard(rig):
    b = rig.start(max_total=1)
    loop = asyncio.new_event_loop()
    lease = loop.run_until_complete(rig.pool.acquire())
    conn = lease.conn
    timers = list(loop._scheduled)  # kept, so that the pool gets no sign of the close
    loop.close()
    b.discard(lease)
    conn.closed = True  # left to its own finalizer
    assert b.use() != [conn]
    assert timers


@pytest.mark.kinds("threads")
def test_an_error_of_a_call_that_was_put_off_is_logged_and_harms_nothing(rig, caplog):
    a = rig.start(hooks=CHECKS, max_size=1)
    lease = a.acquire()
    lease.conn.holder = None
    rig.backend.fail("commit")
    inside_lock(rig, a, lambda: lease.__exit__(None, None, None))
    assert "a finalizer's call to a pool raised Fault" in caplog.text
    a.use()


@pytest.mark.parametrize("used_by", ["on_new_thread(use)", "use()"])
def test_the_main_thread_can_close_a_pool_while_it_holds_the_lock_of_threading(used_by):
    script = f"""
        import threading, shardpool
        from tests.support.backend import Backend, make_manager
        from tests.support.threads import on_new_thread

        shardpool._runtime.helpers.LINGER = 0
        pool = shardpool.Pool(make_manager(Backend()))
        use = lambda: pool.acquire().release()
        {used_by}
        with threading._active_limbo_lock:  # as in threading.enumerate(), when a signal comes
            pool.close(wait=0)
        print(pool.close(wait=10))
    """
    assert run_script(script) == "True"
