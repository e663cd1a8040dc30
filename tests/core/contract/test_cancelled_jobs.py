"""What a pool does for a borrower whose job is cancelled."""

import asyncio
import threading
from concurrent.futures import CancelledError
from contextvars import copy_context

import pytest

from shardpool import AsyncManager, AsyncPool, Manager, Pool
from shardpool._runtime.cancellation import Cancellation, of_task, of_thread
from shardpool.adapters import TaskLease, require_commit
from tests.support.backend import CHECKS, Gate
from tests.support.threads import PATIENCE, eventually, on_new_thread


def as_job(actor, job, function, *args):
    """Start a call in a job: as a thread pool's function, or else as its coroutine."""

    def call():
        of_task.set(job)
        return function(*args)

    return actor.start(call) if hasattr(actor, "loop") else actor.start(copy_context().run, call)


def failure(future):
    return type(future.exception(PATIENCE))


class Blocking(Manager):
    """A connection is the list of the calls made on it."""

    def __init__(self):
        self.gate = Gate()
        self.gate.open()

    def connect(self):
        return []

    def commit(self, conn):
        conn.append("commit")

    def disconnect(self, conn):
        conn.append("disconnect")

    def cancel(self, conn):
        self.gate.block()
        conn.append("cancel")


class Awaiting(AsyncManager):
    async def connect(self):
        return []

    async def disconnect(self, conn):
        conn.append("disconnect")

    async def cancel(self, conn):
        await asyncio.sleep(0)
        conn.append("cancel")


def in_context(job, function):
    context = copy_context()
    context.run(of_task.set, job)
    return context.run(function)


@pytest.mark.kinds("threads", "loops")
def test_a_wait_ends_and_the_queue_goes_on(rig):
    a, b, c = rig.start(3, max_total=1, acquire_timeout=None)
    lease, job = a.acquire(), Cancellation()
    other = rig.queue(c)  # so that the pool is saturated, and the engine could wait by itself
    waiting = as_job(b, job, rig.pool.acquire)
    rig.expect(waiting=2)
    job.cancel()
    assert failure(waiting) in (CancelledError, asyncio.CancelledError)
    a.release(lease)
    c.release(other.result(PATIENCE))
    rig.expect(waiting=0, timeouts=0, closed=0)


def test_a_cancelled_job_gets_no_connection_and_commits_nothing(rig):
    a, job = rig.start(hooks=CHECKS), Cancellation()
    [conn] = a.use()
    lease = as_job(a, job, rig.pool.acquire).result(PATIENCE)
    [spare] = a.use()
    job.cancel()
    assert failure(as_job(a, job, rig.pool.acquire)) in (CancelledError, asyncio.CancelledError)
    with pytest.raises(CancelledError, match="not committed"):
        require_commit(lease)
    assert failure(a.start_exit(lease)) in (CancelledError, asyncio.CancelledError)
    assert "commit" not in conn.calls
    assert a.use() == [spare]


@pytest.mark.parametrize("thread_bound", [False, True])
def test_cancels_repeat_and_the_connection_is_closed_only_after_the_last(thread_bound):
    manager, job = type("Bound", (Blocking,), {"thread_bound": thread_bound})(), Cancellation()
    with Pool(manager, max_total=None if thread_bound else 2) as pool:
        lease, bystander = in_context(job, pool.acquire), pool.acquire()
        conn = lease.conn
        job.cancel()
        eventually(lambda: len(conn) >= 2)
        manager.gate = Gate()
        manager.gate.reached()
        threading.Thread(target=lambda: (eventually(closing(pool)), manager.gate.open())).start()
        lease.release()
        eventually(lambda: pool.acquire().release() or "disconnect" in conn)
        assert (set(conn[:-1]), conn[-1], job.interrupted) == ({"cancel"}, "disconnect", True)
        assert bystander.conn == []
        bystander.release()


def closing(pool):
    return lambda: pool.metrics().poisoned


def test_a_lease_that_has_ended_is_not_struck():
    job = Cancellation()
    with Pool(Blocking()) as pool:
        in_context(job, pool.acquire).release()
        with pool.acquire() as conn:
            job.cancel()
        assert (conn, job.interrupted, pool.metrics().created) == (["commit"], False, 1)


def test_cancels_stop_with_the_job_though_its_lease_lives_on():
    manager, job = Blocking(), Cancellation()

    def work():
        of_thread.find = lambda: job
        pool.acquire().release()
        lease = pool.acquire()
        job.cancel()
        eventually(lambda: lease.conn)
        job.end()
        eventually(lambda: lease._connection.cancelling is None)
        lease.release()

    with Pool(manager) as pool:
        on_new_thread(work)
        eventually(lambda: pool.metrics().closed == 1)


def test_a_task_that_leaves_first_still_has_its_query_cancelled():
    async def work(pool, job, conns):
        of_task.set(job)
        async with pool.acquire() as conn:
            conns.append(conn)
            job.cancelled = True  # as if the task had been woken before the pool was called back
            raise asyncio.CancelledError

    async def main():
        async with AsyncPool(Awaiting()) as pool:
            conns = []
            await asyncio.wait([asyncio.create_task(work(pool, Cancellation(), conns))])
            assert await pool.close(PATIENCE)
            assert conns == [["cancel", "disconnect"]]

    asyncio.run(main())


def test_a_coroutines_lease_on_a_sync_pool_is_cancelled_too():
    async def work(pool):
        of_task.set(job := Cancellation())
        lease = await TaskLease.acquire(pool)
        conn = lease.lease.conn
        job.cancel()
        with pytest.raises((CancelledError, asyncio.CancelledError)):
            await lease.end(None)
        return conn

    with Pool(Blocking()) as pool:
        conn = asyncio.run(work(pool))
        eventually(lambda: "disconnect" in conn)
        assert set(conn) == {"cancel", "disconnect"}


def test_a_cancel_that_fails_is_logged_once_and_tried_again(caplog):
    class Unreachable(Blocking):
        def cancel(self, conn):
            conn.append("cancel")
            raise ConnectionError

    with Pool(Unreachable()) as pool:
        lease = in_context(job := Cancellation(), pool.acquire)
        conn = lease.conn
        job.cancel()
        eventually(lambda: conn.count("cancel") >= 3)
        lease.release()
        eventually(lambda: conn[-1] == "disconnect")
    assert caplog.text.count("cancel raised ConnectionError") == 1
