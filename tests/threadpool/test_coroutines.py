"""Coroutines on the workers' loops."""

import asyncio
import contextvars
import functools
import gc
import threading
import weakref
from collections import Counter
from concurrent import futures
from concurrent.futures.thread import BrokenThreadPool

import pytest

from shardpool._runtime.loops.run import run
from shardpool._threadpool import ThreadPool
from shardpool._threadpool.coroutines import _BATCH
from tests.support.threads import PATIENCE, Blocker, Thing, collected, eventually


@pytest.fixture
def single():
    with ThreadPool(1) as pool:
        yield pool


async def echo(value):
    await asyncio.sleep(0)
    return value


async def running_loop():
    return asyncio.get_running_loop()


async def fail(error):
    raise error


class Echo:
    async def __call__(self, value):
        return value


@pytest.mark.parametrize(
    "fn",
    [echo, functools.partial(echo), Echo(), Echo().__call__, functools.partial(Echo())],
    ids=["function", "partial", "object", "method", "partial of object"],
)
def test_a_blocked_function_never_stalls_an_async_callable(single, fn):
    with Blocker(single.submit) as blocker:
        assert single.submit(fn, value=7).result() == 7
        assert not blocker.future.done()


def test_a_coroutine_that_a_function_returns_is_run(single):
    assert single.submit(lambda: echo(7)).result() == 7


def test_map_takes_coroutines(single):
    assert list(single.map(echo, range(500))) == list(range(500))


def test_coroutines_interleave_on_one_loop(single):
    barrier = asyncio.Barrier(3)
    waiters = [single.submit(barrier.wait) for _ in range(3)]
    assert {waiter.result(PATIENCE) for waiter in waiters} == {0, 1, 2}


def test_concurrent_coroutines_spread_over_the_loops():
    release, started, held = futures.Future(), threading.Semaphore(0), []

    async def hold():
        started.release()
        await asyncio.wrap_future(release)
        return asyncio.get_running_loop()

    with ThreadPool(3) as pool:
        for _ in range(6):
            held.append(pool.submit(hold))
            assert started.acquire(timeout=PATIENCE)  # a loop seems free while it starts one
        release.set_result(None)
    loops = [future.result() for future in held]
    assert [loops.count(loop) for loop in set(loops)] == [2, 2, 2]


def test_coroutines_in_turn_need_only_one_loop():
    with ThreadPool(3) as pool:
        assert len({pool.submit(running_loop).result() for _ in range(6)}) == 1


def test_run_on_a_worker_uses_the_loop_that_is_its_alone():
    with ThreadPool(3) as pool:
        own = [future.result() for future in pool.broadcast(running_loop)]
        assert [future.result() for future in pool.broadcast(lambda: run(running_loop()))] == own
    assert len({*own, run(running_loop())}) == 4


def test_a_coroutine_sees_a_copy_of_the_submitters_context(single):
    variable = contextvars.ContextVar("variable", default="unset")

    async def swap():
        return variable.set("changed").old_value

    variable.set("mine")
    assert [single.submit(swap).result() for _ in range(2)] == ["mine", "mine"]
    assert single.submit(variable.get).result() == "unset"


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_any_error_settles_the_future_and_the_loop_lives(single, kind):
    error = kind()
    assert single.submit(fail, error).exception(PATIENCE) is error
    assert single.submit(echo, 1).result(PATIENCE) == 1


def test_wrong_arguments_fail_the_future(single):
    assert isinstance(single.submit(echo).exception(), TypeError)


def test_a_coroutine_that_is_cancelled_from_within_cancels_its_future(single):
    future = single.submit(fail, asyncio.CancelledError())
    assert futures.wait([future], PATIENCE).done == {future}
    assert future.cancelled()


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda: fn()], ids=["async", "lambda"])
def test_cancelling_the_future_cancels_the_task_once_and_wait_sees_its_end(single, wrap):
    started, cleaning, cleaned = threading.Event(), threading.Event(), threading.Event()
    release = futures.Future()

    async def job():
        try:
            started.set()
            await asyncio.sleep(PATIENCE * 2)
        finally:
            cleaning.set()
            await asyncio.wrap_future(release)
            cleaned.set()

    future = single.submit(wrap(job))
    assert started.wait(PATIENCE)
    assert future.cancel()
    assert cleaning.wait(PATIENCE)
    assert future.cancel()
    assert not futures.wait([future], 0).done
    release.set_result(None)
    assert futures.wait([future], PATIENCE).done
    assert cleaned.is_set()


def test_a_coroutine_cancelled_before_it_starts_never_runs():
    release, seen = threading.Event(), []

    async def job():
        seen.append(1)

    with ThreadPool(1, initializer=release.wait) as pool:
        future = pool.submit(job)
        assert future.cancel()
        release.set()
    assert futures.wait([future], 0).done
    assert seen == []


def test_a_coroutine_outlives_its_dropped_future_and_a_collection(single):
    waits = []
    ended = threading.Event()

    async def job():
        wait = asyncio.get_running_loop().create_future()
        waits.append(weakref.ref(wait))
        await wait
        ended.set()

    async def wake():
        waits[0]().set_result(None)

    single.submit(job)
    single.submit(echo, 1).result()
    gc.collect()
    single.submit(wake).result()
    assert ended.wait(PATIENCE)


def test_a_finished_coroutine_is_let_go(single):
    thing = Thing()
    single.submit(echo, thing).result()
    ref = weakref.ref(thing)
    del thing
    eventually(lambda: collected(ref))


def test_a_failed_initializer_fails_coroutines_and_is_logged(caplog):
    release, error = threading.Event(), ValueError("no")

    def initializer():
        release.wait(PATIENCE)
        raise error

    with ThreadPool(2, initializer=initializer) as pool:
        queued = [pool.submit(echo, 1), pool.submit_to(1, echo, 1), pool.submit_to(1, int)]
        release.set()
    for future in queued:
        assert isinstance(future.exception(0), BrokenThreadPool)
        assert future.exception().__cause__ is error
    logged = {(r.name, r.levelname, r.exc_info and r.exc_info[1]) for r in caplog.records}
    assert logged == {("shardpool", "ERROR", None), ("concurrent.futures", "CRITICAL", error)}


def test_an_async_initializer_is_refused():
    with pytest.raises(TypeError, match="initializer"):
        ThreadPool(initializer=running_loop)


def test_shutdown_waits_for_coroutines(single):
    queued = [single.submit(asyncio.sleep, 0.01, n) for n in range(300)]
    returned = single.submit(lambda: asyncio.sleep(0.02, "returned"))
    single.shutdown()
    assert [future.result(0) for future in queued] == list(range(300))
    assert returned.result(0) == "returned"


def test_cancel_futures_spares_coroutines_that_have_started(single):
    started, release = threading.Event(), threading.Event()

    async def stall_the_loop():
        started.set()
        release.wait(PATIENCE)
        return await echo("finished")

    running = single.submit(stall_the_loop)
    assert started.wait(PATIENCE)
    queued = single.submit(echo, 1)
    single.shutdown(wait=False, cancel_futures=True)
    assert futures.wait([queued], 0).done
    assert queued.cancelled()
    release.set()
    assert running.result() == "finished"


def test_shutdown_cancels_leftover_tasks_then_closes_generators_then_the_loop(single):
    seen, kept = [], []

    async def generator():
        try:
            yield
        finally:
            seen.append(await echo("generator"))

    async def leftover():
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(await echo("task"))

    async def litter():
        kept.extend([generator(), asyncio.create_task(leftover())])
        await anext(kept[0])
        return asyncio.get_running_loop(), await asyncio.to_thread(threading.current_thread)

    loop, helper = single.submit(litter).result()
    single.shutdown()
    assert seen == ["task", "generator"]
    assert loop.is_closed()
    assert not helper.is_alive()


def test_a_coroutine_cannot_wait_for_its_own_pool(single):
    async def job():
        single.shutdown()

    with pytest.raises(RuntimeError, match="wait=False"):
        single.submit(job).result(PATIENCE)


@pytest.mark.parametrize("cancel", [False, True])
def test_every_coroutine_accepted_during_a_shutdown_settles(cancel):
    def flood(pool, accepted):
        with pytest.raises(RuntimeError, match="after shutdown"):
            while True:
                accepted.append(pool.submit(echo, 1))
                accepted.append(pool.submit(lambda: echo(1)))
                accepted[-2].cancel()

    for _ in range(10):
        pool, accepted = ThreadPool(3), []
        flooder = threading.Thread(target=flood, args=(pool, accepted))
        flooder.start()
        eventually(accepted.__len__)
        pool.shutdown(cancel_futures=cancel)
        flooder.join()
        assert not futures.wait(accepted, 0).not_done


def test_a_burst_of_coroutines_is_shared_about_evenly():
    release = futures.Future()

    async def hold():
        await asyncio.wrap_future(release)
        return asyncio.get_running_loop()

    with ThreadPool(3) as pool:
        held = [pool.submit(hold) for _ in range(300)]
        release.set_result(None)
    loops = [future.result() for future in held]
    assert len(set(loops)) == 3
    assert all(50 <= loops.count(loop) <= 150 for loop in set(loops))


@pytest.mark.parametrize("backlog", ["renewed by each job", "left at shutdown"])
def test_a_backlog_leaves_the_loop_its_turns(single, backlog):
    total, turn, starts, ended = 20 * _BATCH, 0, Counter(), threading.Event()
    loop = single.submit(running_loop).result(PATIENCE)

    def count_turns():
        nonlocal turn
        turn += 1
        if not ended.is_set():
            loop.call_soon(count_turns)

    async def job(successors):
        starts[turn] += 1
        if starts.total() == total:
            ended.set()
        elif successors:
            single.submit(job, successors - 1)

    def submit_all():
        count_turns()
        if backlog == "renewed by each job":
            single.submit(job, total - 1)
        else:
            for _ in range(total):
                single.submit(job, 0)
            single.shutdown(wait=False)
            eventually(lambda: any("_report_end" in repr(handle) for handle in loop._ready))

    loop.call_soon_threadsafe(submit_all)
    assert ended.wait(PATIENCE)
    assert max(starts.values()) <= _BATCH
