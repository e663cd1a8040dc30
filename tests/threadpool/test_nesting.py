"""Jobs that wait for what they have submitted."""

import asyncio
import contextvars
import copy
import queue
import threading
import weakref
from collections import deque
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed, wait

import pytest

import shardpool
from shardpool import ThreadPool
from shardpool._threadpool.future import Wait, caller
from shardpool._threadpool.threads import calling_job
from shardpool._threadpool.waits import Waits
from tests.support.threads import PATIENCE, Blocker, eventually

timeouts = pytest.mark.parametrize("timeout", [None, PATIENCE])


@pytest.fixture(params=[1, 2, 5])
def pool(request):
    with ThreadPool(request.param, "nested") as pool:
        yield pool
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nested")]
    metrics = pool.metrics()
    assert metrics.submitted == metrics.completed + metrics.failed + metrics.cancelled


@pytest.fixture
def single():
    with ThreadPool(1) as pool:
        yield pool


def inside(pool, fn, *args):
    return pool.submit(fn, *args).result(PATIENCE)


@timeouts
def test_a_recursive_job_finishes(pool, timeout):
    def fibonacci(n):
        if n < 2:
            return n
        halves = [pool.submit(fibonacci, n - 1), pool.submit(fibonacci, n - 2)]
        return sum(half.result(timeout) for half in halves)

    assert [job.result(PATIENCE) for job in [pool.submit(fibonacci, 7) for _ in range(3)]] == [
        13
    ] * 3


@timeouts
@pytest.mark.parametrize("buffersize", [None, 2])
def test_nested_maps_finish(pool, timeout, buffersize):
    def leaves(depth):
        below = [depth - 1] * 4
        return sum(pool.map(leaves, below, timeout=timeout, buffersize=buffersize)) if depth else 1

    assert list(pool.map(leaves, [3, 3], timeout=PATIENCE)) == [64, 64]


def by_result(futures):
    return [future.result() for future in futures]


def by_wait(futures):
    return by_result(wait(futures).done)


def by_as_completed(futures):
    return by_result(as_completed(futures))


def by_first_completed(futures):
    pending = futures
    while pending := wait(pending, PATIENCE, FIRST_COMPLETED).not_done:
        pass
    return by_result(futures)


@pytest.mark.parametrize("collect", [by_result, by_wait, by_as_completed, by_first_completed])
def test_threads_follow_the_depth_and_no_subtask_runs_on_an_ancestors(pool, collect):
    def leaves(ancestors):
        assert threading.current_thread() not in ancestors
        threads.add(threading.current_thread())
        if len(ancestors) == 3:
            return 1
        line = (*ancestors, threading.current_thread())
        return sum(collect([pool.submit(leaves, line) for _ in range(6)]))

    threads = set()
    assert inside(pool, leaves, ()) == 216
    assert len(threads) <= 8 * pool.metrics().max_workers


@pytest.mark.parametrize("by", ["submit", "map", "group"])
def test_a_subtask_shares_neither_thread_locals_nor_reentrant_locks(single, by):
    def child(_):
        return hasattr(local, "transaction"), lock.acquire(blocking=False)

    def parent():
        local.transaction = True
        with lock:
            if by == "submit":
                return single.submit(child, 0).result()
            if by == "map":
                return next(single.map(child, [0]))
            with single.group() as group:
                future = group.submit(child, 0)
            return future.result()

    local, lock = threading.local(), threading.RLock()
    assert inside(single, parent) == (False, False)


def test_wait_may_mix_subtasks_with_the_futures_of_another_pool(single):
    def parent():
        futures = [other.submit(ran.wait, PATIENCE), single.submit(ran.set)]
        return len(wait(futures).done)

    ran = threading.Event()
    with ThreadPoolExecutor(1) as other:
        assert inside(single, parent) == 2


def test_a_full_queue_does_not_stop_it():
    def leaves(depth):
        return sum(pool.map(leaves, [depth - 1] * 3)) if depth else 1

    with ThreadPool(2, max_queue=1) as pool:
        assert inside(pool, leaves, 4) == 81


def test_a_function_may_wait_for_a_coroutine_that_awaits_a_function(pool):
    async def coroutine(n):
        return 1 + await asyncio.wrap_future(pool.submit(function, n - 1))

    def function(n):
        return n and pool.submit(coroutine, n).result()

    assert inside(pool, function, 8) == 8


def test_a_subtask_may_wait_for_its_sibling(pool):
    def parent():
        first = pool.submit(int, "7")
        return pool.submit(first.result).result()

    assert inside(pool, parent) == 7


def test_a_subtask_may_need_a_later_one_while_its_parent_only_waits():
    def parent():
        first = pool.submit(lambda: started.set() or later.wait(PATIENCE))
        assert started.wait(PATIENCE)
        pool.submit(later.set)
        return first.result()

    started, later = threading.Event(), threading.Event()
    with ThreadPool(2) as pool:
        assert inside(pool, parent)


@pytest.mark.parametrize("by", ["result", "map"])
def test_a_timeout_holds_although_the_subtask_blocks(single, by):
    def parent():
        with pytest.raises(TimeoutError):
            if by == "result":
                single.submit(release.wait, 2 * PATIENCE).result(0.01)
            else:
                next(single.map(release.wait, [2 * PATIENCE], timeout=0.01))

    release = threading.Event()
    inside(single, parent)
    release.set()


def test_after_a_timeout_unrelated_jobs_still_keep_to_max_workers(single):
    def parent():
        child = single.submit(release.wait, PATIENCE)
        while not child.running():
            with pytest.raises(TimeoutError):
                child.result(0.001)

    release = threading.Event()
    inside(single, parent)
    other = single.submit(int)
    with pytest.raises(TimeoutError):
        other.result(0.02)
    release.set()
    assert other.result(PATIENCE) == 0


def test_polling_its_subtasks_does_not_start_them_all(single):
    def parent():
        for child in [single.submit(release.wait, PATIENCE) for _ in range(5)]:
            with pytest.raises(TimeoutError):
                child.result(0.002)
        return single.metrics().spare_threads

    release = threading.Event()
    assert inside(single, parent) == 1
    release.set()


@timeouts
def test_a_subtask_that_wants_its_parents_lock_does_not_stop_the_parents_next_wait(single, timeout):
    def contend():
        started.set()
        with lock:
            pass

    def parent():
        with lock:
            single.submit(contend)
            single.submit(asyncio.to_thread, started.wait, PATIENCE).result()
            return single.submit(int, "7").result(timeout)

    lock, started = threading.Lock(), threading.Event()
    assert inside(single, parent) == 7


@timeouts
def test_no_unrelated_job_runs_during_the_wait(single, timeout):
    def parent():
        order.append("parent")
        single.submit(order.append, "child").result(timeout)
        list(single.map(order.append, ["item"], timeout=timeout))
        order.append("parent ends")

    order = []
    with Blocker(single.submit):
        single.submit(parent)
        single.submit(order.append, "other")
        last = single.submit_to("key", order.append, "keyed")
    last.result(PATIENCE)
    assert order == ["parent", "child", "item", "parent ends", "other", "keyed"]


@timeouts
def test_a_subtask_has_the_context_and_the_thread_state_of_any_job(timeout):
    def child():
        seen = variable.get(), local.ready
        variable.set("child's")
        return seen

    def initializer():
        variable.set("initial")
        local.ready = True

    def parent():
        variable.set("parent's")
        return pool.submit(child).result(timeout), variable.get()

    variable, local = contextvars.ContextVar("variable"), threading.local()
    with ThreadPool(1, initializer=initializer) as pool:
        assert inside(pool, parent) == (("initial", True), "parent's")


def test_a_subtask_finds_neither_its_parents_error_nor_its_loop(single):
    async def on_a_loop():
        return single.submit(lambda: asyncio.run(asyncio.sleep(0, "ran"))).result()

    def parent():
        try:
            raise KeyError
        except KeyError:
            error = single.submit(int, "x").exception()
        return error.__context__, asyncio.run(on_a_loop())

    assert inside(single, parent) == (None, "ran")


def test_keyed_subtasks_keep_their_worker_and_their_order(pool):
    def note(key, n):
        seen[key].append((threading.current_thread(), n))

    def parent():
        calls = [pool.submit_to(key, note, key, n) for n in range(5) for key in seen]
        for call in reversed(calls):
            call.result()
        return [call.result() for call in pool.broadcast(threading.current_thread)]

    seen = {key: [] for key in range(4)}
    workers = inside(pool, parent)
    assert seen == {key: [(workers[key % len(workers)], n) for n in range(5)] for key in seen}


def test_keyed_subtasks_may_cross_between_workers(pool):
    def hop(n):
        return n and 1 + pool.submit_to(n, hop, n - 1).result()

    assert inside(pool, hop, 12) == 12


def test_a_keyed_wait_that_could_end_only_out_of_order_raises(single):
    def parent():
        single.submit_to("key", order.append, "child").result()

    order = []
    with Blocker(single.submit):
        job = single.submit(parent)
        single.submit_to("key", order.append, "earlier")
    with pytest.raises(RuntimeError, match="would never end"):
        job.result(PATIENCE)
    eventually(lambda: order == ["earlier", "child"])


def test_a_recursive_job_leaves_nothing_in_the_queue(single):
    def parent():
        for _ in range(100):
            single.submit(int).result()
            list(single.map(abs, range(3)))
        return len(single._scheduler().workers.queue)

    assert inside(single, parent) == 0


def test_a_spare_thread_ends_when_it_has_been_idle(single, monkeypatch):
    monkeypatch.setattr("shardpool._threadpool.waits.LINGER", 0.001)
    spare = inside(single, lambda: single.submit(threading.current_thread).result(PATIENCE))
    spare.join(PATIENCE)
    metrics = single.metrics()
    assert (spare.is_alive(), metrics.spare_threads, metrics.completed) == (False, 0, 2)


def test_subtasks_that_each_wait_do_not_get_a_thread_each():
    def child(_):
        pool.submit(asyncio.sleep, 0.005).result()
        return threading.current_thread()

    with ThreadPool(2) as pool:
        threads = inside(pool, lambda: set(pool.map(child, range(60))))
    assert len(threads) <= 4


def test_a_spare_serves_the_coroutine_of_a_subtask_whose_siblings_are_queued(single):
    async def relay(future):
        return await asyncio.wrap_future(future) + await asyncio.wrap_future(single.submit(abs, -1))

    def child(n):
        return single.submit(relay, single.submit(abs, n)).result(PATIENCE)

    assert inside(single, lambda: list(single.map(child, range(20)))) == list(range(1, 21))


def test_a_nested_map_serves_the_coroutines_that_its_items_return(single):
    async def relay(n):
        return await asyncio.wrap_future(single.submit(abs, n))

    def parent():
        return list(single.map(lambda n: relay(n), [-1], timeout=PATIENCE / 2))

    assert inside(single, parent) == [1]


def test_one_item_of_a_map_never_runs_the_subtask_of_another_inside_its_wait(single):
    events = []

    def item(n):
        if n == 0:
            single.submit_to("a", events.append, "unrelated")
        else:
            single.submit_to("b", events.append, "first").result()
            single.submit_to("b", events.append, "second").result()
            events.append("waited")

    with Blocker(single.submit):  # so that both items are queued before the first subtask
        results = single.map(item, range(2), timeout=PATIENCE)
    list(results)
    single.shutdown()
    assert events == ["first", "second", "waited", "unrelated"]


def test_a_keyed_job_waits_its_turn_while_a_spare_holds_the_workers_place(single):
    def child():
        started.set()
        release.wait(PATIENCE)

    def parent():
        subtask = single.submit(child)
        while not started.is_set():
            with pytest.raises(TimeoutError):
                subtask.result(0.01)

    started, release, order = threading.Event(), threading.Event(), []
    with Blocker(single.submit):
        first = single.submit(parent)
        single.submit(order.append, "other")
        last = single.submit_to("key", order.append, "keyed")
    first.result(PATIENCE)
    eventually(lambda: not single._scheduler().workers.members[0].job)
    release.set()
    last.result(PATIENCE)
    assert order == ["other", "keyed"]


def test_a_spare_gets_its_keyed_subtask_after_its_lender_has_moved_on(single):
    def child():
        started.set()
        release.wait(PATIENCE)
        return single.submit_to("key", abs, -1).result(PATIENCE)

    def parent():
        subtask = single.submit(child)
        while not started.is_set():
            with pytest.raises(TimeoutError):
                subtask.result(0.01)
        return subtask

    started, release = threading.Event(), threading.Event()
    with Blocker(single.submit):
        first = single.submit(parent)
        single.submit(int)
        single.submit_to("key", int)
    subtask = first.result(PATIENCE)
    release.set()
    assert subtask.result(PATIENCE) == 1


def test_a_keyed_wait_survives_an_inbox_that_changes_while_it_is_copied(single):
    class Contended(deque):
        def copy(self):
            if races:
                raise races.pop()
            return deque(self)

    def parent():
        single._scheduler().workers.members[0].inbox = Contended()
        return single.submit_to("key", int, "7").result()

    races = [RuntimeError("deque mutated during iteration")]
    assert (single.submit(parent).result(PATIENCE), races) == (7, [])


async def by_wrapping(pool, fn, items):
    return await asyncio.gather(*(asyncio.wrap_future(pool.submit(fn, each)) for each in items))


async def by_executor(pool, fn, items):
    return [await asyncio.get_running_loop().run_in_executor(pool, fn, each) for each in items]


async def by_group(pool, fn, items):
    async with pool.group() as group:
        first, rest = group.submit(fn, items[0]), group.map(fn, items[1:])
    return [first.result(), *rest]


async def by_a_coroutine(pool, fn, items):
    return await asyncio.wrap_future(pool.submit(by_wrapping, pool, fn, items))


@pytest.mark.parametrize("run", [asyncio.run, shardpool.run])
@pytest.mark.parametrize("collect", [by_wrapping, by_executor, by_group, by_a_coroutine])
def test_a_function_that_runs_a_loop_may_await_its_subtasks(pool, run, collect):
    def leaves(ancestors):
        assert threading.current_thread() not in ancestors
        threads.add(threading.current_thread())
        if len(ancestors) == 3:
            return 1
        line = (*ancestors, threading.current_thread())
        return sum(run(asyncio.wait_for(collect(pool, leaves, [line] * 4), PATIENCE)))

    threads = set()
    assert inside(pool, leaves, ()) == 64
    assert len(threads) <= 8 * pool.metrics().max_workers


@pytest.mark.parametrize("run", [asyncio.run, shardpool.run])
def test_a_coroutine_that_a_function_runs_may_block_on_a_subtask(single, run):
    async def main():
        return single.submit(int).result(PATIENCE), *single.map(abs, [-1], timeout=PATIENCE)

    assert inside(single, lambda: run(main())) == (0, 1)


def test_an_await_outlasts_a_wait_that_blocks_its_loop(single):
    async def main():
        gate = threading.Event()
        awaited = [asyncio.wrap_future(single.submit(each)) for each in (gate.wait, int)]
        single.submit(gate.set).result()
        return await asyncio.wait_for(asyncio.gather(*awaited), PATIENCE)

    assert inside(single, lambda: asyncio.run(main())) == [True, 0]


def test_a_function_that_has_ended_lends_its_place_no_longer(single):
    async def abandon():
        started.append(single.submit(gate.wait, PATIENCE))
        started.append(single.submit(threading.current_thread))
        for each in started:
            each.add_done_callback(id)

    gate, started = threading.Event(), []
    inside(single, lambda: asyncio.run(abandon()))
    gate.set()
    assert started[1].result(PATIENCE) is inside(single, threading.current_thread)


async def by_key(pool, key, fn):
    return await asyncio.wait_for(asyncio.wrap_future(pool.submit_to(key, fn)), PATIENCE / 2)


async def by_key_in_a_coroutine(pool, key, fn):
    return await asyncio.wrap_future(pool.submit(by_key, pool, key, fn))


async def by_key_in_a_group(pool, key, fn):
    async with pool.group() as group:
        future = group.submit(by_key, pool, key, fn)
    return future.result()


def test_a_worker_runs_the_keyed_subtask_of_a_coroutine_that_it_waits_for(pool):
    def parent():
        child = pool.submit(by_key_in_a_coroutine, pool, 0, threading.current_thread)
        return child.result() is threading.current_thread()

    assert pool.submit_to(0, parent).result(PATIENCE)


@pytest.mark.parametrize("run", [asyncio.run, shardpool.run])
@pytest.mark.parametrize("collect", [by_key, by_key_in_a_coroutine, by_key_in_a_group])
def test_a_keyed_subtask_fails_if_its_own_worker_awaits_it(single, run, collect):
    error = single.submit(lambda: run(collect(single, 0, int))).exception(PATIENCE)
    [error] = getattr(error, "exceptions", [error])
    assert "would never end" in str(error)


def test_of_two_workers_that_await_each_others_keys_one_fails():
    def parent(key):
        both.wait(PATIENCE)
        return asyncio.run(by_key(pool, key, int))

    both = threading.Barrier(2)
    with ThreadPool(2) as pool:
        jobs = [pool.submit_to(key, parent, 1 - key) for key in range(2)]
        errors = [job.exception(PATIENCE) for job in jobs]
    assert {type(error) for error in errors} == {RuntimeError, type(None)}


def test_a_mere_callback_on_a_keyed_subtask_is_no_wait(single):
    async def main():
        (future := single.submit_to("key", int, "7")).add_done_callback(id)
        return future

    assert inside(single, lambda: asyncio.run(main())).result(PATIENCE) == 7


def test_an_await_that_was_given_up_no_longer_counts_as_a_wait(single):
    def child():
        started.set()
        assert given_up.wait(PATIENCE)
        return single.submit_to("key", int, "7").result()

    async def main():
        awaited = asyncio.wrap_future(subtask := single.submit(child))
        assert started.wait(PATIENCE)
        awaited.cancel()
        await asyncio.sleep(0)
        given_up.set()
        eventually(lambda: subtask.done() or len(single._scheduler().workers.waits) == 2)
        return subtask

    started, given_up = threading.Event(), threading.Event()
    assert inside(single, lambda: asyncio.run(main())).result(PATIENCE) == 7


def test_a_cancelled_coroutine_may_await_a_keyed_subtask_as_it_cleans_up(single):
    async def child():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            awaited = asyncio.wrap_future(keyed := single.submit_to("key", int, "7"))
            cleaning.put(keyed)
            await awaited

    async def main():
        awaited = asyncio.wrap_future(single.submit(child))
        assert started.wait(PATIENCE)
        awaited.cancel()
        await asyncio.sleep(0)
        return cleaning.get(timeout=PATIENCE)

    started, cleaning = threading.Event(), queue.SimpleQueue()
    assert inside(single, lambda: asyncio.run(main())).result(PATIENCE) == 7


def test_what_another_thread_clears_without_the_lock_is_read_once(single):
    def fleeting(name, value):
        """Its field is cleared just after the first read."""
        reads = iter([value])
        return type("Fleeting", (), {name: property(lambda _: next(reads, None)), "spares": {}})()

    async def check():
        scope, wait = calling_job(scheduler), Wait()
        waits = Waits(workers := copy.copy(scheduler.workers))
        assert waits._choose_deeper(fleeting("scope", scope), wait) is None

        workers.waits, workers.count_free = {fleeting("scope", scope): wait}, int
        workers.ring_waits(scope.family)
        assert not wait.empty()  # it was rung

        waits._waits = {caller.thread: wait}
        awaiter = scope, weakref.ref(asyncio.current_task())
        assert waits._needs(caller.thread, fleeting("awaiter", awaiter))

    scheduler = single._scheduler()
    inside(single, lambda: asyncio.run(check()))
