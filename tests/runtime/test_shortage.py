"""At a limit of threads or descriptors a pool serves what it has, on time, and loses nothing."""

import _thread
import asyncio
import errno
import logging
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

import shardpool
from shardpool import AsyncPool, Pool, PoolTimeout, Reservoir
from shardpool._pools.threads.runner import MOST_CLOSES
from shardpool._runtime import helpers
from shardpool._runtime.loops import companions
from tests.core.faults.processes import in_new_process
from tests.support.actors import ThreadActor
from tests.support.backend import MOVES, Backend, make_manager
from tests.support.threads import PATIENCE, eventually, on_new_thread


@contextmanager
def no_threads():
    threading.stack_size(2**46)
    try:
        yield
    finally:
        threading.stack_size(0)


@contextmanager
def no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack:
        with suppress(OSError):
            while True:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


SHORTAGES = {"threads": no_threads, "descriptors": no_descriptors}


def start(**options):
    logging.getLogger("shardpool").addHandler(logging.NullHandler())
    return (backend := Backend()), Pool(make_manager(backend), **options)


def assert_whole(backend, pool):
    with ExitStack() as stack:
        for _ in range(pool.config.max_total):
            stack.enter_context(pool.acquire(PATIENCE))
    assert pool.close(PATIENCE)
    assert not backend.open + backend.violations
    assert backend.peak_open <= pool.config.max_total


def newcomers_in_a_shortage(shortage):
    backend, pool = start(max_total=1, reservoir=Reservoir(1), leak_timeout=60)
    actors = [ThreadActor(pool, backend) for _ in range(3)]
    [conn] = actors[0].use()
    with SHORTAGES[shortage]():
        for actor in actors[1:]:
            assert actor.use() == [conn]
            assert actor.do(shardpool.run, asyncio.sleep(0, "shared")) == "shared"
            actor.end()
    assert_whole(backend, pool)


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_new_thread_gets_an_idle_connection_and_shares_a_loop(shortage):
    in_new_process(newcomers_in_a_shortage, shortage)


def first_use_with_no_descriptors():
    backend, pool = start(max_total=1, reap_interval=0.005, idle_timeout=0.01)
    with no_descriptors():
        pool.acquire().discard()
    pool.acquire().release()
    eventually(lambda: not backend.open)  # so the reaper has started after all
    assert_whole(backend, pool)


def test_a_shard_works_without_a_loop_and_gets_one_later():
    in_new_process(first_use_with_no_descriptors)


@pytest.mark.kinds("threads")
def test_a_pool_that_never_gets_a_loop_still_serves_and_closes(rig, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("shardpool._pools.threads.runner.claim_for_timers", refuse)
    monkeypatch.setattr("shardpool._pools.runner.shared_claim", refuse)
    a = rig.start(leak_timeout=60)
    a.discard(a.acquire())
    a.use(2)
    assert [shard.ticker for shard in rig.pool._runner.shards()] == [None]
    assert rig.pool.close(PATIENCE)
    assert not rig.backend.open


def first_use_with_no_threads():
    backend, pool = start(max_total=1)
    backend.hang("connect")  # on the caller's thread, this would be for good
    with no_threads(), pytest.raises(PoolTimeout, match="dialling"):
        pool.acquire(0.01)
    backend.heal()
    assert_whole(backend, pool)


def test_a_dial_that_finds_no_thread_keeps_the_deadline_and_starts_later():
    in_new_process(first_use_with_no_threads)


def redial_with_no_threads():
    helpers.LINGER = 0
    backend, pool = start(max_total=1)
    pool.acquire().discard()
    eventually(helpers._helpers()._in_reserve.locked)
    with no_threads():
        for _ in range(3):
            pool.acquire(PATIENCE).discard()
    assert_whole(backend, pool)
    eventually(
        lambda: not any("-dial" in t.name or "-close" in t.name for t in threading.enumerate())
    )


def test_an_open_pool_keeps_one_helper_so_that_it_can_still_dial_and_close():
    in_new_process(redial_with_no_threads)


def close_parked_with_no_descriptors():
    async def main():
        async with pool.acquire():
            pass
        pool.invalidate()
        async with pool.acquire(PATIENCE):
            pass
        assert await pool.close(PATIENCE)

    backend = Backend()
    manager = make_manager(backend, awaiting=True, hooks=MOVES)
    pool = AsyncPool(manager, max_total=1, reservoir=Reservoir(1))
    with asyncio.Runner() as runner, no_descriptors():
        runner.run(main())
    assert (len(backend.conns), backend.open, backend.violations) == (2, [], [])


def test_a_parked_async_connection_is_closed_although_no_loop_can_start():
    in_new_process(close_parked_with_no_descriptors)


def footprint():
    return _thread._count(), len(os.listdir("/dev/fd"))


def a_burst_of_threads():
    def work(_):
        shardpool.run(asyncio.sleep(0))
        together.wait(PATIENCE)

    async def leave_a_task():
        return asyncio.get_running_loop(), asyncio.create_task(asyncio.Event().wait())

    companions.LINGER = companions._TASK_POLL = 0.01
    before, together = footprint(), threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
        loop, task = threads.submit(shardpool.run, leave_a_task()).result()
    eventually(lambda: footprint() == (before[0] + 1, before[1] + 3))
    time.sleep(0.05)  # gives that loop its chance to stop too soon
    assert not task.done()
    loop.call_soon_threadsafe(task.cancel)
    eventually(lambda: footprint() == before)
    assert on_new_thread(lambda: shardpool.run(asyncio.sleep(0, 1)))


def test_a_loop_that_no_thread_and_no_task_uses_gives_back_its_thread_and_descriptors():
    in_new_process(a_burst_of_threads)


def many_threads_and_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (120, 120))
    backend, pool = start(max_total=1)
    before = footprint()[1]
    for actor in [ThreadActor(pool, backend) for _ in range(60)]:
        actor.use()
    assert footprint()[1] - before == 30


def test_loops_take_at_most_a_quarter_of_the_descriptors():
    in_new_process(many_threads_and_few_descriptors)


@pytest.mark.kinds("threads")
def test_closes_that_hang_hold_a_bounded_number_of_threads_and_stop_no_dial(rig):
    many = 3 * MOST_CLOSES
    a = rig.start(max_size=None)
    a.use(many)
    closes = rig.backend.hang("disconnect", many)
    rig.pool.invalidate()
    a.use()
    closes.reached(MOST_CLOSES)
    a.use(3)
    assert rig.backend.calls["disconnect"] == MOST_CLOSES
    closes.open()
    rig.expect(closed=many)


def log_through_the_pool_with_no_threads():
    class ToDatabase(logging.Handler):
        def emit(self, record):
            if record.name == "app":
                with suppress(PoolTimeout):
                    pool.acquire(0.01)

    backend, pool = start(max_total=1)
    pool.invalidate()  # starts the shield
    shardpool.run(asyncio.sleep(0))
    logging.root.addHandler(ToDatabase())
    with no_threads():
        logging.getLogger("app").warning("hello")
    assert_whole(backend, pool)


def test_a_logging_handler_may_use_the_pool_in_a_shortage():
    in_new_process(log_through_the_pool_with_no_threads)


def closes_that_end_their_threads():
    threading.excepthook = id
    backend, pool = start(max_total=1)
    backend.fail("disconnect", MOST_CLOSES + 1, asyncio.CancelledError())
    for _ in range(MOST_CLOSES + 1):
        pool.acquire(PATIENCE).discard()
    assert_whole(backend, pool)


def test_a_close_that_ends_its_thread_gives_its_turn_back():
    in_new_process(closes_that_end_their_threads)


def lease_that_outlives_its_thread():
    companions.LINGER = companions._TASK_POLL = 0.01
    backend = Backend()
    pool = AsyncPool(make_manager(backend, awaiting=True, hooks=["commit"]))
    lease = on_new_thread(lambda: shardpool.run(pool.acquire()))
    time.sleep(0.1)  # gives its loop the chance to stop too soon
    asyncio.run(lease.__aexit__(None, None, None))
    eventually(lambda: not backend.open)
    assert backend.conns[0].calls == ["commit", "disconnect"]


def test_a_loop_runs_on_while_a_lease_needs_it():
    in_new_process(lease_that_outlives_its_thread)
