"""What `ThreadPoolExecutor` does, `ThreadPool` does: every test runs on both."""

import asyncio
import itertools
import os
import sys
import threading
import weakref
from concurrent import futures
from concurrent.futures.thread import BrokenThreadPool

import pytest

from shardpool._threadpool import ThreadPool
from tests.support.threads import PATIENCE, Blocker, Thing, collected, eventually, run_script


@pytest.fixture(params=[futures.ThreadPoolExecutor, ThreadPool])
def executor(request):
    return request.param


@pytest.fixture
def pool(executor):
    with executor(4) as pool:
        yield pool


@pytest.fixture
def single(executor):
    with executor(1) as pool:
        yield pool


def fail(error):
    raise error


def test_arguments_reach_the_function_even_if_named_fn_or_self(pool):
    future = pool.submit(lambda *args, **kwargs: (args, kwargs), 1, fn=2, self=3)
    assert isinstance(future, futures.Future)
    assert future.result() == ((1,), {"fn": 2, "self": 3})


@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit, KeyboardInterrupt])
def test_any_error_settles_the_future_and_the_worker_lives(single, kind):
    worker = single.submit(threading.current_thread).result()
    error = kind()
    assert single.submit(fail, error).exception() is error
    assert single.submit(threading.current_thread).result() is worker


def test_something_uncallable_fails_its_future(pool):
    assert isinstance(pool.submit(None).exception(), TypeError)


def test_one_worker_runs_functions_in_order(single):
    seen = []
    futures.wait([single.submit(seen.append, n) for n in range(500)])
    assert seen == list(range(500))


def test_no_function_waits_while_a_worker_is_free(pool):
    barrier = threading.Barrier(4)
    for _ in range(100):
        batch = [pool.submit(barrier.wait, PATIENCE) for _ in range(4)]
        assert {future.result() for future in batch} == {0, 1, 2, 3}


def test_workers_start_on_need_and_are_named_after_the_prefix(executor):
    def names():
        return sorted(t.name for t in threading.enumerate() if t.name.startswith("lazy"))

    with executor(2, "lazy") as pool:
        assert names() == []
        with Blocker(pool.submit):
            assert names() == ["lazy_0"]
            with Blocker(pool.submit):
                pool.submit(int)
                assert names() == ["lazy_0", "lazy_1"]
    assert names() == []


@pytest.mark.parametrize("given", [None, 1.5])
def test_the_number_of_workers(executor, given):
    cpus = getattr(os, "process_cpu_count", os.cpu_count)()
    release = threading.Event()
    with executor(given, "counted") as pool:
        for _ in range(40):
            pool.submit(release.wait, PATIENCE)
        count = sum(thread.name.startswith("counted") for thread in threading.enumerate())
        release.set()
    assert count == (2 if given else min(32, cpus + 4))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": -1}, ValueError),
        ({"max_workers": "4"}, TypeError),
        ({"initializer": 1}, TypeError),
    ],
)
def test_bad_arguments_are_refused(executor, options, kind):
    with pytest.raises(kind):
        executor(**options)


def test_a_future_goes_from_pending_through_running_to_done(single):
    with Blocker(single.submit) as blocker:
        queued = single.submit(int)
        assert (blocker.future.running(), blocker.future.cancel()) == (True, False)
        assert (queued.running(), queued.done()) == (False, False)
        assert "pending" in repr(queued)
    assert queued.result() == 0
    assert (queued.running(), queued.done(), queued.cancel()) == (False, True, False)
    with pytest.raises(futures.InvalidStateError):
        queued.set_result(1)


def test_a_future_has_every_field_of_a_stock_one(pool):
    future = pool.submit(int)
    assert [name for name in vars(futures.Future()) if not hasattr(future, name)] == []


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_waiting_for_a_future_times_out(single, timeout):
    with Blocker(single.submit) as blocker:
        for wait in blocker.future.result, blocker.future.exception:
            with pytest.raises(TimeoutError):
                wait(timeout)
    assert blocker.future.result() is True


def test_every_thread_that_waits_for_a_future_is_woken(single, pool):
    with Blocker(single.submit) as blocker:
        waiters = [pool.submit(blocker.future.result) for _ in range(4)]
        eventually(lambda: all(waiter.running() for waiter in waiters))
    assert [waiter.result(PATIENCE) for waiter in waiters] == [True] * 4


def test_a_cancelled_function_never_runs(single, pool):
    seen = []
    with Blocker(single.submit):
        future = single.submit(seen.append, 1)
        waiter = pool.submit(future.result)
        assert future.cancel()
        assert isinstance(waiter.exception(PATIENCE), futures.CancelledError)
    assert futures.wait([future], PATIENCE).done == {future}
    assert seen == []


def test_callbacks_run_in_order_whatever_one_raises(single):
    seen = []
    with Blocker(single.submit) as blocker:
        blocker.future.add_done_callback(lambda _: seen.append(1))
        blocker.future.add_done_callback(lambda _: fail(ValueError()))
        blocker.future.add_done_callback(lambda _: seen.append(2))
    single.submit(int).result()
    blocker.future.add_done_callback(lambda _: seen.append(3))
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("when", [futures.FIRST_COMPLETED, futures.FIRST_EXCEPTION])
def test_wait_returns_early(pool, when):
    with Blocker(pool.submit) as blocker:
        failed = pool.submit(fail, ValueError())
        assert futures.wait([blocker.future, failed], None, when) == ({failed}, {blocker.future})


def test_as_completed_yields_in_order_of_completion(pool):
    with Blocker(pool.submit) as slow, Blocker(pool.submit) as quick:
        completed = futures.as_completed([slow.future, quick.future], PATIENCE)
        for blocker in quick, slow:
            blocker.release()
            assert next(completed) is blocker.future


def test_map_keeps_order_and_stops_at_the_shortest(pool):
    assert list(pool.map(pow, range(50), itertools.repeat(2), chunksize=7)) == [
        n**2 for n in range(50)
    ]


def test_map_submits_at_once_and_raises_in_turn(pool):
    divisors = iter([1, 0, 2])
    results = pool.map(lambda n: 2 // n, divisors)
    assert list(divisors) == []
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_cancels_the_rest_on_timeout(single):
    seen = []
    with Blocker(single.submit), pytest.raises(TimeoutError):
        next(single.map(seen.append, range(3), timeout=0.01))
    single.shutdown()
    assert seen == []


@pytest.mark.parametrize(
    "executor", [ThreadPool, futures.ThreadPoolExecutor][: 1 + (sys.version_info >= (3, 14))]
)
def test_map_reads_only_buffersize_ahead(pool):
    numbers = itertools.count()
    results = pool.map(str, numbers, buffersize=3)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(numbers) == 5
    assert list(pool.map(str, range(3), buffersize=2)) == ["0", "1", "2"]
    with pytest.raises(ValueError, match="buffersize"):
        pool.map(str, [], buffersize=0)
    with pytest.raises(TypeError, match="buffersize"):
        pool.map(str, [], buffersize=2.0)


def test_asyncio_can_use_it_even_as_the_default_executor(executor):
    async def main():
        loop = asyncio.get_running_loop()
        pool = executor(2, "default")
        loop.set_default_executor(pool)
        assert await loop.run_in_executor(pool, pow, 2, 3) == 8
        assert await asyncio.wrap_future(pool.submit(pow, 2, 4)) == 16
        return await asyncio.to_thread(threading.current_thread)

    worker = asyncio.run(main())
    assert worker.name.startswith("default")
    assert not worker.is_alive()


def test_the_initializer_runs_first_on_each_worker(executor):
    local = threading.local()
    barrier = threading.Barrier(3)

    def read(_):
        barrier.wait(PATIENCE)
        return local.value

    with executor(3, initializer=setattr, initargs=(local, "value", 7)) as pool:
        assert list(pool.map(read, range(3))) == [7, 7, 7]


def test_a_failed_initializer_breaks_the_pool(executor):
    release = threading.Event()
    with executor(1, initializer=lambda: release.wait(PATIENCE) and fail(ValueError())) as pool:
        queued = [pool.submit(int) for _ in range(3)]
        release.set()
        assert [type(future.exception()) for future in queued] == [BrokenThreadPool] * 3
        with pytest.raises(BrokenThreadPool):
            pool.submit(int)


def test_shutdown_finishes_queued_work_and_refuses_more(single):
    with Blocker(single.submit):
        queued = single.submit(int)
        single.shutdown(wait=False)
        assert not queued.done()
        with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
            single.submit(int)
    single.shutdown()
    assert queued.result(0) == 0


def test_shutdown_can_cancel_what_has_not_started(single):
    with Blocker(single.submit) as blocker:
        queued = single.submit(int)
        single.shutdown(wait=False, cancel_futures=True)
        assert queued.cancelled()
    assert blocker.future.result() is True


def test_a_job_cannot_wait_for_its_own_pool(single):
    with Blocker(single.submit):
        future = single.submit(single.shutdown)
    assert isinstance(future.exception(), RuntimeError)


@pytest.mark.parametrize("cancel", [False, True])
def test_every_future_accepted_during_a_shutdown_settles(executor, cancel):
    def flood(pool, accepted):
        with pytest.raises(RuntimeError):
            while True:
                accepted.append(pool.submit(int))

    for _ in range(10):
        pool, accepted = executor(3), []
        flooders = [threading.Thread(target=flood, args=(pool, accepted)) for _ in range(2)]
        for thread in flooders:
            thread.start()
        eventually(accepted.__len__)
        pool.shutdown(cancel_futures=cancel)
        for thread in flooders:
            thread.join()
        assert all(future.done() for future in accepted)


def test_a_finished_job_is_let_go(single):
    argument = Thing()
    result = single.submit(lambda _: Thing(), argument).result()
    refs = weakref.ref(argument), weakref.ref(result)
    del argument, result
    eventually(lambda: all(map(collected, refs)))


def test_a_dropped_pool_finishes_its_work_and_its_workers_end(executor):
    pool = executor(1)
    with Blocker(pool.submit):
        queued = pool.submit(threading.current_thread)
        ref = weakref.ref(pool)
        del pool
        assert collected(ref)
    worker = queued.result(PATIENCE)
    worker.join(PATIENCE)
    assert not worker.is_alive()


def test_exit_finishes_queued_work_and_refuses_more(executor):
    printed = run_script(f"""
        import threading, time
        from {executor.__module__} import {executor.__name__} as Executor

        def submit_until_refused():
            try:
                while True:
                    pool.submit(int)
                    time.sleep(0.001)
            except RuntimeError as error:
                print(error)

        pool = Executor(1)
        started = threading.Event()
        pool.submit(started.wait)
        pool.submit(submit_until_refused)
        pool.submit(print, "queued")
        started.set()
    """)
    assert printed == "cannot schedule new futures after interpreter shutdown\nqueued"
