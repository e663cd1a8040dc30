"""`map` in batches. What it shares with `ThreadPoolExecutor.map` is in test_executor."""

import asyncio
import itertools
import threading
import weakref
from concurrent.futures import CancelledError
from concurrent.futures.thread import BrokenThreadPool

import pytest

from shardpool import ThreadPool
from shardpool._threadpool.batch import Map
from shardpool._threadpool.engine import Tally
from shardpool._threadpool.future import JobFuture
from shardpool._threadpool.mapping import _FIRST_BATCH
from tests.support.threads import PATIENCE, Blocker, Thing, collected, eventually, run_script

sources = pytest.mark.parametrize("source", [list, iter])
buffers = pytest.mark.parametrize("buffersize", [None, 1, 7, 1000])


@sources
@buffers
def test_each_item_runs_once_and_its_result_comes_in_order(source, buffersize):
    def note(n):
        ran.append(n)
        return -n

    ran, items = [], range(40_000 if buffersize is None else 2000)
    with ThreadPool(3) as pool:
        assert list(pool.map(note, source(items), buffersize=buffersize)) == [-n for n in items]
    assert sorted(ran) == list(items)


def test_no_item_gets_a_future(monkeypatch):
    monkeypatch.setattr("shardpool._threadpool.batch.JobFuture", None)
    monkeypatch.setattr("shardpool._threadpool.scheduler.JobFuture", None)
    with ThreadPool(2) as pool:
        assert list(pool.map(pow, [2, 3, 4], itertools.repeat(2))) == [4, 9, 16]
        assert list(pool.map(pow)) == []


def test_a_result_that_is_a_future_or_an_error_is_only_a_result():
    with ThreadPool(1) as pool:
        items = [pool.submit(int), ValueError(), None, (1, 2)]
        assert isinstance(items[0], JobFuture)
        assert list(pool.map(lambda item: item, items)) == items


@sources
@pytest.mark.parametrize("blocked", [0, 1, 5000, 16_383])
def test_an_item_that_blocks_holds_up_neither_later_items_nor_earlier_results(source, blocked):
    def item(n):
        ran.append(n)
        return n != blocked or release.wait(PATIENCE)

    ran, release = [], threading.Event()
    with ThreadPool(2) as pool:
        results = pool.map(item, source(range(20_000)))
        assert all(itertools.islice(results, blocked))
        eventually(lambda: len(ran) == 20_000)
        release.set()
        assert all(results)


def test_neighbours_after_many_quick_items_can_still_meet():
    barrier = threading.Barrier(3, timeout=PATIENCE)
    with ThreadPool(3) as pool:
        met = pool.map(lambda n: barrier.wait() if 9000 <= n < 9003 else 0, range(10_000))
        assert sum(met) == 3


def test_an_item_starts_while_the_input_is_blocked():
    def items():
        yield started
        assert started.wait(PATIENCE)

    started = threading.Event()
    with ThreadPool(1) as pool:
        assert list(pool.map(threading.Event.set, items())) == [None]


@pytest.mark.parametrize("ending", ["error", "timeout", "close"])
def test_however_it_ends_early_the_rest_are_cancelled(ending):
    def item(n):
        ran.append(n)
        if n == 1 and ending == "error":
            raise KeyError(n)
        return n == 0 or release.wait(PATIENCE)

    ran, release, last = [], threading.Event(), 2 if ending == "error" else 1
    with ThreadPool(1) as pool:
        results = pool.map(item, range(50_000), timeout=0 if ending == "timeout" else None)
        eventually(lambda: last in ran)
        assert next(results)
        if ending == "close":
            results.close()
        else:
            with pytest.raises(KeyError if ending == "error" else TimeoutError):
                next(results)
        release.set()
    assert ran == list(range(last + 1))
    assert pool.metrics().cancelled == 50_000 - len(ran)


def test_a_shutdown_that_cancels_is_met_at_the_first_item_that_had_not_started():
    with ThreadPool(1) as pool:
        started, release = threading.Event(), threading.Event()
        results = pool.map(lambda _: started.set() or release.wait(PATIENCE), range(100))
        assert started.wait(PATIENCE)
        pool.shutdown(wait=False, cancel_futures=True)
        release.set()
    assert next(results) is True
    with pytest.raises(CancelledError):
        next(results)


def test_a_failed_initializer_fails_the_items():
    release = threading.Event()
    with ThreadPool(2, initializer=lambda: release.wait(PATIENCE) / 0) as pool:
        results = pool.map(abs, range(100))
        release.set()
        with pytest.raises(BrokenThreadPool):
            next(results)


def test_coroutines_that_items_return_are_run_and_cancelled_with_the_rest():
    with ThreadPool(2) as pool:
        results = pool.map(lambda delay: asyncio.sleep(delay, "slept"), [0, 60, 60])
        assert next(results) == "slept"
        eventually(lambda: pool.metrics().queued == 0 and pool.metrics().idle_workers == 2)
        results.close()
    assert pool.metrics().cancelled == 2


def test_a_coroutine_returned_after_the_map_has_ended_is_cancelled_too():
    def item(n):
        if n:
            started.set()
            release.wait(PATIENCE)
        return asyncio.sleep(n * PATIENCE)

    started, release = threading.Event(), threading.Event()
    with ThreadPool(1) as pool:
        results = pool.map(item, range(2))
        next(results)
        assert started.wait(PATIENCE)
        results.close()
        release.set()
    assert pool.metrics().cancelled == 1


@pytest.mark.parametrize("buffersize", [1, 5, 100])
def test_an_endless_input_is_read_only_a_buffer_ahead(buffersize):
    numbers = itertools.count()
    with ThreadPool(2) as pool:
        results = pool.map(abs, numbers, buffersize=buffersize)
        assert list(itertools.islice(results, 300)) == list(range(300))
        assert next(numbers) <= 300 + buffersize


def test_an_endless_map_lets_other_jobs_have_their_turn():
    with ThreadPool(1) as pool:
        with Blocker(pool.submit):
            results = pool.map(abs, itertools.count(), buffersize=4)
            other = pool.submit(int)
        assert list(itertools.islice(results, 5)) == list(range(5))
        assert other.done()


def test_a_generators_item_is_freed_once_it_has_run():
    def things():
        refs.append(weakref.ref(thing := Thing()))
        yield thing

    refs = []
    with ThreadPool(1) as pool:
        results = pool.map(bool, things())
        eventually(lambda: collected(refs[0]))
        assert list(results) == [True]


@pytest.mark.parametrize("fn", ["abs", "lambda n: asyncio.sleep(0)"])
def test_with_a_buffer_memory_stays_flat(fn):
    printed = run_script(f"""
        import asyncio, gc, itertools, sys
        from shardpool import ThreadPool

        def after(items):
            sum(1 for _ in itertools.islice(results, items))
            gc.collect()
            return sys.getallocatedblocks()

        with ThreadPool(2) as pool:
            results = pool.map({fn}, itertools.count(1000), buffersize=20)
            print(-after(1000) + after(10_000))
            results.close()
    """)
    assert int(printed) < 3000


def test_a_subclass_that_wraps_submit_sees_each_item():
    class Doubling(ThreadPool):
        def submit(self, fn, /, *args):
            return super().submit(lambda: 2 * fn(*args))

    with Doubling(2) as pool:
        assert list(pool.map(abs, range(3))) == [0, 2, 4]


def test_an_item_never_passes_a_job_that_was_submitted_before_it_was_read():
    gate = threading.Event()
    with ThreadPool(1) as pool:
        pool.submit(gate.wait, PATIENCE)
        futures = (pool.submit(abs, -n) for n in range(5))
        results = pool.map(lambda future: future.result(0), futures)
        gate.set()
        assert list(results) == list(range(5))


def test_the_last_item_runs_if_another_worker_empties_the_batch_before_it(monkeypatch):
    def begin_turn(job):
        if len(job._batches) > 1:
            while job._batches[0].ready:
                job._batches[0].run(Tally(), _FIRST_BATCH)
        usual(job)

    usual, all_read, items = Map.begin_turn, threading.Event(), range(_FIRST_BATCH + 1)
    monkeypatch.setattr(Map, "begin_turn", begin_turn)
    with ThreadPool(1) as pool:
        pool.submit(all_read.wait)
        results = pool.map(abs, iter(items), timeout=PATIENCE)
        all_read.set()
        assert list(results) == list(items)
