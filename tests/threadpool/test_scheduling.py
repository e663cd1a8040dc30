"""`submit_to`, `broadcast`, `max_queue`, and workers that are short."""

import asyncio
import functools
import threading
from concurrent import futures

import pytest

from shardpool._runtime.loops.run import run
from shardpool._threadpool import ThreadPool
from tests.support.threads import PATIENCE, Blocker


@pytest.fixture
def outsiders():
    with futures.ThreadPoolExecutor(4) as outsiders:
        yield outsiders


def is_blocked(call):
    return not futures.wait([call], 0.02).done


@pytest.mark.parametrize("kind", ["function", "coroutine"])
def test_equal_keys_start_on_one_worker_in_order(kind):
    seen = {key: [] for key in range(5)}

    def function(key, n):
        seen[key].append((threading.current_thread(), n))

    async def coroutine(key, n):
        function(key, n)

    with ThreadPool(3) as pool:
        for n in range(200):
            for key in seen:
                equal_key = float(key) if n % 2 else key
                pool.submit_to(equal_key, function if kind == "function" else coroutine, key, n)
    for calls in seen.values():
        assert calls == [(calls[0][0], n) for n in range(200)]
    assert len({calls[0][0] for calls in seen.values()}) == 3


def test_an_unhashable_key_is_refused():
    with ThreadPool(1) as pool, pytest.raises(TypeError, match="unhashable"):
        pool.submit_to([], int)


def test_keyed_and_unkeyed_functions_take_their_turns():
    seen = []
    with ThreadPool(1) as pool, Blocker(pool.submit):
        for n in range(12):
            submit = pool.submit if n % 3 else functools.partial(pool.submit_to, "key")
            submit(seen.append, n)
    assert seen == list(range(12))


def test_a_worker_that_takes_a_keyed_function_leaves_no_other_waiting():
    barrier = threading.Barrier(2)
    for attempt in range(60):
        with ThreadPool(2) as pool:
            if attempt % 2:
                futures.wait(pool.broadcast(int))
            for key in range(3):
                pair = pool.submit_to(key, barrier.wait, PATIENCE), pool.submit(barrier.wait)
                assert {future.result() for future in pair} == {0, 1}


def test_broadcast_runs_once_on_every_worker_even_a_busy_one():
    with ThreadPool(3, "all") as pool, Blocker(pool.submit):
        calls = pool.broadcast(lambda: threading.current_thread().name)
    assert [call.result() for call in calls] == ["all_0", "all_1", "all_2"]


def test_the_extras_are_refused_after_shutdown():
    pool = ThreadPool(1)
    pool.shutdown()
    for fn in int, asyncio.sleep:
        for submit in pool.submit, pool.broadcast, functools.partial(pool.submit_to, 1):
            with pytest.raises(RuntimeError, match="after shutdown"):
                submit(fn, 0)


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), (-1, ValueError), ("8", TypeError)])
def test_a_bad_max_queue_is_refused(limit, kind):
    with pytest.raises(kind, match="max_queue"):
        ThreadPool(max_queue=limit)


@pytest.mark.parametrize("method", [("submit",), ("submit_to", "key"), ("broadcast",)], ids=str)
def test_a_full_queue_blocks_until_a_function_starts(outsiders, method):
    with ThreadPool(1, max_queue=2) as pool:
        with Blocker(pool.submit):
            pool.submit(int)
            pool.submit_to("key", int)
            call = outsiders.submit(getattr(pool, method[0]), *method[1:], int)
            assert is_blocked(call)
        assert call.exception(PATIENCE) is None


def test_cancelling_a_queued_function_makes_room(outsiders):
    with ThreadPool(1, max_queue=1) as pool, Blocker(pool.submit) as blocker:
        queued = pool.submit(int)
        call = outsiders.submit(pool.submit, int)
        assert is_blocked(call)
        queued.cancel()
        call.result()
        assert not blocker.future.done()


def test_shutdown_refuses_those_who_wait_for_room(outsiders):
    with ThreadPool(1, max_queue=1) as pool, Blocker(pool.submit) as blocker:
        pool.submit(int)
        calls = [outsiders.submit(pool.submit, int) for _ in range(3)]
        assert is_blocked(calls[-1])
        pool.shutdown(wait=False)
        assert [type(call.exception()) for call in calls] == [RuntimeError] * 3
        assert not blocker.future.done()


def test_a_full_queue_blocks_neither_coroutines_nor_the_pools_own_jobs():
    def function():
        return [pool.submit(int) for _ in range(3)]

    async def coroutine():
        return function()

    def overfill():
        return function() + run(coroutine()) + pool.submit(coroutine).result()

    with ThreadPool(1, max_queue=1) as pool:
        assert [future.result() for future in pool.submit(overfill).result(PATIENCE)] == [0] * 9
        with Blocker(pool.submit) as blocker:
            pool.submit(int)
            assert pool.submit(asyncio.sleep, 0, "ran").result() == "ran"
            assert not blocker.future.done()


def test_many_submitters_all_get_through_a_small_queue(outsiders):
    with ThreadPool(2, max_queue=1) as pool:
        totals = outsiders.map(lambda _: sum(pool.map(abs, range(200))), range(4))
        assert list(totals) == [sum(range(200))] * 4


@pytest.mark.parametrize("fn", [int, asyncio.sleep])
def test_a_callback_that_exits_does_not_end_the_worker(fn, caplog):
    def leave(_):
        raise SystemExit

    release = threading.Event()
    with ThreadPool(1, initializer=release.wait) as pool:
        pool.submit(fn, 0).add_done_callback(leave)
        release.set()
        assert pool.submit(fn, 0).exception(PATIENCE) is None
    assert "SystemExit" in caplog.text


def test_a_job_is_not_accepted_if_its_worker_cannot_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    seen = []
    with ThreadPool(2) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            for submit in pool.submit, pool.broadcast, functools.partial(pool.submit_to, 1):
                with pytest.raises(RuntimeError, match="can't start"):
                    submit(seen.append, "refused")
        pool.submit(seen.append, "accepted")
    assert seen == ["accepted"]
