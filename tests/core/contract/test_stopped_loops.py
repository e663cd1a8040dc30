"""Event loops that are not running: between two runs, or dropped without being closed."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardpool import AsyncManager, AsyncPool
from shardpool._engine import advance_clock
from shardpool.managers import streams
from tests.core.faults.processes import ask
from tests.support.tag_server import TagServer
from tests.support.threads import PATIENCE, eventually

pytestmark = pytest.mark.kinds("loops", "bound-loops")


async def use(pool):
    async with pool.acquire(PATIENCE) as conn:
        return conn


@pytest.fixture
def stopped(rig):
    """A loop between two runs. The pool's only place is taken by its idle connection."""
    rig.start(0, max_total=1)
    with asyncio.Runner() as runner:
        runner.conn = runner.run(use(rig.pool))
        yield runner


@pytest.mark.parametrize("expired", [False, True])
def test_an_idle_connection_of_a_stopped_loop_does_not_hold_the_cap(rig, stopped, expired):
    stopped.conn.home = None  # as its loop is not running, another may have to touch it
    advance_clock(601 * expired)
    [conn] = rig.actor().use()
    assert (conn is stopped.conn) == (rig.kind == "loops" and not expired) != stopped.conn.closed
    stopped.run(use(rig.pool))


def test_a_close_that_its_loop_left_unfinished_does_not_hold_the_cap(rig, stopped):
    async def begin_to_close():
        lease = await rig.pool.acquire()
        discarding = asyncio.create_task(lease.discard())
        while not close.arrivals:
            await asyncio.sleep(0)
        return discarding

    close = rig.backend.hang("disconnect")
    discarding = stopped.run(begin_to_close())
    waiter = rig.queue(b := rig.actor())
    advance_clock(1)
    b.release(waiter.result(PATIENCE))
    close.open()
    stopped.run(asyncio.wait([discarding]))
    eventually(lambda: stopped.run(asyncio.sleep(0, stopped.conn.closed)))
    rig.backend.peak_open = 1  # that `disconnect` had begun, and only not returned


def test_below_the_cap_a_stopped_loop_keeps_its_connections(rig):
    b = rig.start(max_total=2)
    with asyncio.Runner() as runner:
        conn = runner.run(use(rig.pool))
        assert b.use() != [conn]
        assert runner.run(use(rig.pool)) is conn


class Unmovable(streams.TCP):
    immovable_reason = "the test says so"


@pytest.mark.parametrize("manager", [streams.TCP, Unmovable])
def test_real_streams_of_stopped_loops_serve_other_loops_within_the_cap(manager):
    def work(number):
        with asyncio.Runner() as runner:
            for _ in range(10):
                runner.run(ask(pool, b"%d" % number))

    with TagServer() as server, ThreadPoolExecutor(4) as threads:
        pool = AsyncPool(manager("127.0.0.1", server.port), max_total=2, acquire_timeout=PATIENCE)
        with asyncio.Runner() as first, asyncio.Runner() as second:
            first.run(ask(pool))
            second.run(ask(pool))
            list(threads.map(work, range(4)))
        assert asyncio.run(pool.close(PATIENCE))
        assert (server.requests, server.overlaps, server.peak) == (42, 0, 2)


@pytest.mark.filterwarnings("ignore:unclosed event loop:ResourceWarning")
def test_a_dropped_loop_is_collected_although_its_connections_refer_to_it():
    class Pinning(AsyncManager):
        async def connect(self):
            return [asyncio.get_running_loop()]

    pool, loop = AsyncPool(Pinning(), max_total=1), asyncio.new_event_loop()
    loop.run_until_complete(use(pool))
    dropped = weakref.ref(loop)
    # The loop's finalizer closes these, and fails if the collector has finalized them first.
    with loop._ssock, loop._csock:
        del loop
        eventually(lambda: (gc.collect(), dropped() is None and not pool.metrics().live)[1])
    metrics = pool.metrics()
    assert (metrics.acquires, metrics.closed) == (1, 1)
    asyncio.run(use(pool))


def test_a_dial_that_a_stopped_loop_has_not_begun_does_not_hold_the_cap(rig):
    async def begin_to_wait():
        waiting = asyncio.create_task(use(rig.pool))
        while not rig.pool.metrics().waiting:
            await asyncio.sleep(0)
        return waiting

    a = rig.start(max_total=1)
    lease = a.acquire()
    with asyncio.Runner() as runner:
        stranded = runner.run(begin_to_wait())
        a.discard(lease)
        waiter = rig.queue(a)
        advance_clock(1)
        a.release(waiter.result(PATIENCE))
        runner.run(asyncio.wait([stranded]))
    assert "cancelled" in str(stranded.exception())
