"""`AsyncPool` on loops that it does not own, and beside `run` and `ThreadPool`."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import weakref
from concurrent.futures import wait

import pytest
import uvloop

import shardpool
from shardpool import AsyncManager, AsyncPool, Pool, PoolError, PoolTimeout, ThreadPool
from shardpool._pools.loops.runner import LoopRunner
from tests.support.backend import CHECKS, MOVES, Backend, Fault, Gate, make_manager
from tests.support.threads import PATIENCE, eventually

pytestmark = pytest.mark.kinds("loops", "bound-loops")


class ForEver(Gate):
    async def wait(self):
        self.arrivals.append(None)
        await asyncio.Future()


async def use(pool):
    async with pool.acquire() as conn:
        return conn


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_each_run_gets_a_shard_that_retires_with_its_loop(rig, run):
    rig.start(0, max_total=1, hooks=CHECKS)
    conns = {run(use(rig.pool)) for _ in range(5)}
    assert len(conns) == (1 if rig.kind == "loops" else 5)
    assert len(rig.backend.open) == (rig.kind == "loops")


def test_acquire_is_a_coroutine_for_every_purpose(rig):
    async def main():
        for wrap in (asyncio.create_task, asyncio.ensure_future, asyncio.shield):
            lease = await wrap(rig.pool.acquire())
            async with lease as conn:
                assert conn is lease.conn
        cancelled = asyncio.create_task(rig.pool.acquire())
        cancelled.cancel()
        await asyncio.wait([cancelled])
        rig.pool.acquire().close()

    rig.start().do(main)
    rig.expect(acquires=3, created=1, idle=1)


def test_a_loop_closed_without_shutdown_drops_its_connections_unasked(rig):
    b = rig.start(max_total=2)
    loop = asyncio.new_event_loop()
    lease = loop.run_until_complete(rig.pool.acquire())
    idle = loop.run_until_complete(use(rig.pool))
    leased = lease.conn
    loop.close()
    b.release(lease)
    assert not {idle, leased} & set(b.use(2))
    assert idle.calls == leased.calls == []
    rig.expect(closed=2, live=2)
    idle.closed = leased.closed = True  # left to their own finalizers
    rig.backend.peak_open = 0


def test_a_loop_closed_under_a_waiter_and_a_dial_loses_no_place(rig):
    b = rig.start(max_total=1)
    rig.backend.plan("connect", [gate := ForEver()])
    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(use(rig.pool)) for _ in range(2)]
    while not gate.arrivals:
        loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del tasks
    eventually(lambda: (gc.collect(), not rig.backend.running.total())[1])
    b.use()
    rig.expect(waiting=0, live=1, connect_failures=0)


def test_the_end_of_a_run_cancels_a_hung_dial(rig):
    async def main():
        with pytest.raises(PoolTimeout):
            await rig.pool.acquire(0.01)

    b = rig.start(max_total=1)
    rig.backend.hang("connect")
    asyncio.run(main())
    b.use()
    rig.expect(connect_failures=0)


def test_a_blocked_loop_does_not_strand_a_waiter_of_another(rig):
    a, b, c = rig.start(3, max_total=2)
    a.use()
    lease = b.acquire()
    blocked, unblock = threading.Event(), threading.Event()
    a.start(lambda: (blocked.set(), unblock.wait(PATIENCE)))
    blocked.wait(PATIENCE)
    with pytest.raises(PoolTimeout):
        c.acquire(0.01)
    waiter = c.start_acquire()
    b.release(lease)
    c.release(waiter.result(PATIENCE / 2))
    unblock.set()


@pytest.mark.parametrize("leak_timeout", [None, 99], ids=["hit path", "slow path"])
def test_a_check_is_cut_short_at_the_deadline(rig, leak_timeout):
    a = rig.start(hooks=CHECKS, max_size=1, leak_timeout=leak_timeout)
    [conn] = a.use()
    rig.backend.hang("recycle")
    with pytest.raises(PoolTimeout, match="checking"):
        a.acquire(0.01)
    assert a.use() != [conn]


def test_a_timeout_error_of_the_checks_own_only_rejects(rig):
    a = rig.start(hooks=CHECKS)
    [conn] = a.use()
    gate = rig.backend.hang("recycle")
    caller = a.start_acquire()
    gate.reached()
    gate.open(TimeoutError())
    assert caller.result(PATIENCE).conn is not conn
    a.release(caller.result())
    rig.expect(timeouts=0, recycle_failures=1)


def test_a_dial_runs_in_a_copy_of_its_callers_context_and_the_default_close_is_awaited():
    request = contextvars.ContextVar("request", default=None)

    class Conn:
        closed = False

        async def close(self):
            self.closed = True

    class Witness(AsyncManager):
        async def connect(self):
            conn = Conn()
            conn.request = request.get()
            return conn

    async def main():
        request.set("mine")
        async with AsyncPool(Witness()) as pool:
            return await use(pool)

    conn = asyncio.run(main())
    assert (conn.request, conn.closed) == ("mine", True)


def test_a_plain_thread_sees_the_shard_of_its_companion_loop(rig):
    def view():
        before = rig.pool.local_size()
        assert shardpool.run(use(rig.pool)) is shardpool.run(use(rig.pool))
        return before, rig.pool.local_size(), rig.pool.local_idle()

    rig.start(0)
    with ThreadPool(1) as workers:
        assert workers.submit(view).result(PATIENCE) == (0, 1, 1)


@pytest.mark.parametrize("awaiting", [False, True])
def test_broadcast_warms_every_worker_and_shutdown_leaves_the_connections(awaiting):
    backend = Backend()
    manager = make_manager(backend, awaiting=awaiting, hooks=MOVES)
    pool = (AsyncPool if awaiting else Pool)(manager, min_idle=1)
    with ThreadPool(3) as workers:
        for future in workers.broadcast(pool.warm):
            future.result(PATIENCE)
        assert [future.result() for future in workers.broadcast(pool.local_idle)] == [1, 1, 1]
    assert pool.metrics().idle == len(backend.open) == 3
    assert asyncio.run(pool.close(PATIENCE)) if awaiting else pool.close(PATIENCE)
    assert not backend.open + backend.violations


def test_a_loop_that_shuts_down_waits_for_a_job_that_another_is_about_to_give_it(rig, monkeypatch):
    owner, thief = rig.start(2, max_total=1)
    [conn] = owner.use()
    launch = LoopRunner.launch

    def preempted(driver, kind, shard, job):
        if shard is not None and shard.loop is owner.loop and not shard.ended:
            threading.Thread(target=owner.end).start()
            eventually(lambda: shard.ended)
            owner.thread.join(0.05)
        launch(driver, kind, shard, job)

    monkeypatch.setattr(LoopRunner, "launch", preempted)
    thief.use()
    assert conn.calls[0] in ("detach", "disconnect")


@pytest.mark.parametrize("hook", CHECKS)
@pytest.mark.parametrize("ending", ["returns", "raises", "is cancelled"])
def test_a_hook_that_suspends_on_the_hit_path_is_finished_on_the_slow_one(rig, hook, ending):
    a = rig.start(hooks=CHECKS, max_size=1)
    [conn] = a.use()
    gate = rig.backend.hang(hook)
    request = a.start(use, rig.pool)
    gate.reached()
    if ending == "is cancelled":
        request.interrupt()
    else:
        gate.open(Fault() if ending == "raises" else None)
    wait([request], PATIENCE)
    assert request.cancelled() == (ending == "is cancelled")
    assert request.cancelled() or bool(request.exception()) == (
        (hook, ending) == ("commit", "raises")
    )
    assert (a.use() == [conn]) == (ending == "returns")


@pytest.mark.parametrize("conn", [None, (1, 2), StopIteration(3)], ids=repr)
def test_any_object_can_be_a_connection_and_a_hook_may_give_any_awaitable(conn):
    class Odd(AsyncManager):
        async def connect(self):
            return conn

        def reset(self, conn):
            return asyncio.ensure_future(asyncio.sleep(0))

    async def main():
        async with AsyncPool(Odd()) as pool:
            for _ in range(2):
                async with pool.acquire() as given:
                    assert given is conn
            assert pool.metrics().created == 1

    asyncio.run(main())


def test_one_acquire_serves_one_block(rig):
    async def main():
        acquiring = rig.pool.acquire()
        async with acquiring:
            with pytest.raises(PoolError, match="once for each use"):
                await acquiring.__aenter__()

    rig.start().do(main)
    rig.expect(acquires=1, idle=1)


def test_each_end_of_a_block_can_be_a_task(rig):
    async def main():
        for _ in range(2):
            acquiring = rig.pool.acquire()
            conn = await asyncio.create_task(acquiring.__aenter__())
            await asyncio.create_task(acquiring.__aexit__(None, None, None))
        rig.pool.acquire().__aenter__().close()
        cancelled = asyncio.create_task(rig.pool.acquire().__aenter__())
        cancelled.cancel()
        await asyncio.wait([cancelled])
        return conn.calls

    assert rig.start(hooks=CHECKS).do(main) == ["commit", "reset", "recycle", "commit", "reset"]


def test_a_cancellation_from_within_a_background_hook_is_not_put_off():
    seen = []

    class Impatient(AsyncManager):
        async def connect(self):
            return 1

        async def disconnect(self, conn):
            try:
                async with asyncio.timeout(0):
                    await asyncio.sleep(0.5)
            except TimeoutError:
                seen.append(conn)

    async def main():
        async with AsyncPool(Impatient()) as pool:
            await use(pool)

    asyncio.run(main())
    assert seen == [1]


def test_a_loop_that_closes_after_its_pool_still_settles_its_jobs(rig):
    b = rig.start()
    loop = asyncio.new_event_loop()
    conn = loop.run_until_complete(use(rig.pool))
    rig.backend.plan("disconnect", [gate := ForEver()])
    b.do(rig.pool.close)
    while not gate.arrivals:
        loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    assert b.do(rig.pool.close, PATIENCE / 2)
    eventually(lambda: (gc.collect(), conn.closed)[1])


def test_a_loop_shuts_down_although_a_dial_ignores_its_cancellation(monkeypatch):
    monkeypatch.setattr("shardpool._pools.loops.runner.CLOSE_WAIT", 0.01)

    class Stubborn(AsyncManager):
        async def connect(self):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.Event().wait()

    async def give_up():
        with pytest.raises(PoolTimeout):
            await pool.acquire(0)
        await asyncio.sleep(0)

    pool, loop = AsyncPool(Stubborn(), max_total=1), asyncio.new_event_loop()
    loop.run_until_complete(give_up())
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
    assert asyncio.run(pool.close(wait=PATIENCE))


def test_the_close_of_a_parked_connection_outlasts_a_collection():
    futures = []

    class Lingering(AsyncManager):
        async def connect(self):
            return 1

        def detach(self, conn):
            return conn

        async def attach(self, parked):
            return parked

        async def disconnect(self, conn):
            futures.append(weakref.ref(future := asyncio.Future()))  # as a stream's reader is held
            await future

    pool = AsyncPool(Lingering())
    asyncio.run(use(pool))
    assert not asyncio.run(pool.close(0))
    eventually(lambda: futures)
    gc.collect()
    futures[0]().get_loop().call_soon_threadsafe(futures[0]().set_result, None)
    assert asyncio.run(pool.close(PATIENCE))


def test_a_close_that_has_not_begun_survives_the_cancelling_of_every_task():
    """As when a thread pool's loop winds down. Its place must not be freed with no `disconnect`."""

    async def main():
        async with AsyncPool(make_manager(backend, awaiting=True)) as pool:
            await (await pool.acquire()).release()
            pool._runner.state.drain(None, None)
            await asyncio.sleep(0)  # the job is now a task
            [closing] = asyncio.all_tasks() - {asyncio.current_task()}
            closing.cancel()
            await asyncio.wait([closing])

    backend = Backend()
    asyncio.run(main())
    assert (len(backend.conns), backend.open) == (1, [])


@pytest.mark.kinds("bound-loops")
def test_a_timeout_says_that_it_waited_for_another_loop(rig):
    a, b = rig.start(2, max_total=1)
    a.use()
    closing = rig.backend.hang("disconnect")
    waiting = b.start_acquire(0)
    assert "waiting for another loop" in str(waiting.exception(PATIENCE))
    closing.open()
