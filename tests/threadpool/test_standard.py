"""What programs expect of any executor: order, fairness, timeouts, Ctrl-C and tracers."""

import array
import itertools
import operator
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import pytest

from shardpool import ThreadPool, cancelled
from tests.support.threads import PATIENCE, Blocker, collected, eventually


@pytest.mark.parametrize("source", [list, iter, lambda items: array.array("q", items)])
@pytest.mark.parametrize("quick", [0, 31, 5000])
def test_no_item_waits_while_a_later_one_holds_its_worker(source, quick):
    def item(n):
        if n >= quick + 3:
            assert met.wait(PATIENCE)
        elif n >= quick:
            barrier.wait(PATIENCE)

    met = threading.Event()
    barrier = threading.Barrier(3, met.set)
    with ThreadPool(3) as pool:
        assert len(list(pool.map(item, source(range(quick + 200))))) == quick + 200


def test_a_maps_first_item_does_not_wait_for_all_the_threads_to_start(monkeypatch):
    def start(thread):
        started.append(thread)
        assert len(started) < 10 or ran.wait(PATIENCE)
        stock(thread)

    started, ran, stock = [], threading.Event(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start)
    with ThreadPool(100) as pool:
        assert list(pool.map(lambda _: ran.set(), range(100), timeout=PATIENCE)) == [None] * 100


@pytest.mark.parametrize("by", ["submit", "submit_to", "map"])
def test_a_big_map_shares_the_workers(by):
    with ThreadPool(2) as pool:
        big = pool.map(time.sleep, [0.005] * 100_000)
        if by == "map":
            assert list(pool.map(abs, [-1, -2], timeout=PATIENCE)) == [1, 2]
        else:
            future = pool.submit(abs, -1) if by == "submit" else pool.submit_to(0, abs, -1)
            assert future.result(PATIENCE) == 1
        big.close()


@pytest.mark.parametrize("max_queue", [None, 100])
def test_closing_a_map_before_its_first_result_cancels_it(max_queue):
    ran = []
    with ThreadPool(1, max_queue=max_queue) as pool, Blocker(pool.submit):
        pool.map(ran.append, range(50)).close()
    assert ran == []


def test_a_maps_timeout_covers_its_wait_for_room():
    ran = []
    with ThreadPool(1, max_queue=2) as pool, Blocker(pool.submit), pytest.raises(TimeoutError):
        list(pool.map(ran.append, range(50), timeout=0.01))
    assert ran == []


@pytest.mark.parametrize("by", ["map", "submit"])
def test_the_queued_subtasks_of_a_maps_items_are_cancelled_with_it(by):
    def leaf(n):
        ran.append(n)
        eventually(cancelled)

    def branch(_):
        with pytest.raises(CancelledError):
            if by == "map":
                list(pool.map(leaf, range(50)))
            else:
                [future.result() for future in [pool.submit(leaf, n) for n in range(50)]]

    ran = []
    with ThreadPool(1) as pool:
        results = pool.map(branch, [0], timeout=0)
        eventually(lambda: ran)
        with pytest.raises(TimeoutError):
            next(results)
    assert (ran, pool.metrics().failed) == ([0], 0)


def test_a_map_that_ends_well_cancels_nothing_that_its_items_left_behind():
    over = threading.Event()
    with ThreadPool(1) as pool:
        [left] = pool.map(pool.submit, [lambda: over.wait(PATIENCE) and cancelled()])
        over.set()
        assert left.result(PATIENCE) is False


def test_a_pool_is_collected_although_the_results_of_its_map_are_kept():
    pool = ThreadPool(1)
    worker, results = pool.submit(threading.current_thread).result(), pool.map(abs, [-1])
    ref = weakref.ref(pool)
    del pool
    eventually(lambda: collected(ref) and not worker.is_alive())
    assert list(results) == [1]


def test_a_shutdown_spares_the_job_for_which_a_thread_was_started():
    pool = ThreadPool(1)
    with pool._scheduler().lock:  # so that the worker cannot have taken it
        first, second = pool.submit(abs, -1), pool.submit(int)
        pool.shutdown(wait=False, cancel_futures=True)
    assert (first.result(PATIENCE), second.cancelled()) == (1, True)
    pool.shutdown()


def test_ctrl_c_in_the_pools_block_drops_the_jobs_that_have_not_started():
    ran = []
    with pytest.raises(KeyboardInterrupt), ThreadPool(1) as pool:
        blocker = Blocker(pool.submit)
        pool.map(ran.append, range(5))
        pool.submit_to(0, ran.append, 0)
        last = pool.submit_to(0, ran.append, 0)
        pool.submit(ran.append, 0)
        last.add_done_callback(lambda _: blocker.release())
        raise KeyboardInterrupt
    assert ran == []


def test_a_tracer_that_patches_the_standard_submit_reaches_every_kind_of_job(monkeypatch):
    def submit(self, fn, /, *args, **kwargs):
        return stock(self, copy_context().run, fn, *args, **kwargs)

    trace, stock = ContextVar("trace", default=None), ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit)
    with ThreadPool(1) as pool:
        for request in "ab":
            trace.set(request)
            with pool.group() as group:
                futures = [group.submit(trace.get), pool.submit(trace.get)]
            futures += [pool.submit_to(0, trace.get), *pool.broadcast(trace.get)]
            seen = [future.result(PATIENCE) for future in futures]
            assert {*seen, *pool.map(trace.get, [None])} == {request}


@pytest.mark.parametrize("options", [{}, {"max_queue": 500}])
@pytest.mark.parametrize("buffersize", [None, 4])
def test_an_unordered_map_gives_each_result_when_it_is_ready(options, buffersize):
    def item(n):
        assert n or release.wait(PATIENCE)
        return n

    release = threading.Event()
    with ThreadPool(2, **options) as pool:
        results = pool.map(item, iter(range(100)), ordered=False, buffersize=buffersize)
        assert sorted(itertools.islice(results, 99)) == list(range(1, 100))
        release.set()
        assert list(results) == [0]


def test_an_unordered_map_raises_an_error_ahead_of_a_slow_item():
    with ThreadPool(2) as pool, pytest.raises(ZeroDivisionError):
        next(pool.map(lambda n: eventually(cancelled) if n else 1 / n, [1, 0], ordered=False))


@pytest.mark.parametrize("buffersize", [None, 2])
def test_a_map_over_sized_inputs_knows_how_many_results_are_left(buffersize):
    with ThreadPool(2) as pool:
        results = pool.map(pow, range(9), [2] * 5, buffersize=buffersize)
        assert (len(results), next(results), operator.length_hint(results)) == (5, 0, 4)
        endless = pool.map(abs, itertools.count(), buffersize=2)
        assert operator.length_hint(endless, -1) == -1
        endless.close()
