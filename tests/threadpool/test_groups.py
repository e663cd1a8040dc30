"""Groups, and how their cancellation reaches running work."""

import asyncio
import signal
import sqlite3
import threading
from concurrent.futures import CancelledError

import pytest

from shardpool import Pool, ThreadPool, cancelled, run
from shardpool.managers.sqlite import SQLite
from tests.support.threads import PATIENCE, Blocker, eventually

ENDLESS = "with recursive c(n) as (select 1 union all select n + 1 from c) select count(*) from c"


@pytest.fixture
def pool():
    with ThreadPool(3, "grouped") as pool:
        yield pool
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("grouped")]
    metrics = pool.metrics()
    assert metrics.submitted == metrics.completed + metrics.failed + metrics.cancelled


class Endless:
    """Work that ends only when it is cancelled, in each form that a job can take."""

    def __init__(self):
        self.started, self.stopped = threading.Event(), False

    def function(self, _=None):
        self.started.set()
        eventually(cancelled)
        self.stopped = True

    async def coroutine(self, _=None):
        try:
            self.started.set()
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            await asyncio.sleep(0.005)
            self.stopped = cancelled()
            raise

    def start(self, form, pool, group):
        def nested_group():
            with pool.group() as inner:
                inner.submit(self.function)

        async def nested_async_group():
            async with pool.group() as inner:
                inner.submit(self.function)

        {
            "function": lambda: group.submit(self.function),
            "coroutine": lambda: group.submit(self.coroutine),
            "returned coroutine": lambda: group.submit(lambda: self.coroutine()),
            "run": lambda: group.submit(lambda: run(self.coroutine())),
            "item": lambda: group.map(self.function, [0]),
            "async item": lambda: group.map(self.coroutine, [0]),
            "nested group": lambda: group.submit(nested_group),
            "nested async group": lambda: group.submit(nested_async_group),
            "nested map": lambda: group.submit(lambda: list(pool.map(self.function, [0]))),
        }[form]()
        assert self.started.wait(PATIENCE)


forms = pytest.mark.parametrize(
    "form",
    [
        *("function", "coroutine", "returned coroutine", "run", "item", "async item"),
        *("nested group", "nested async group", "nested map"),
    ],
)


def fail(*_):
    raise KeyError


@pytest.mark.parametrize("from_a_job", [False, True])
def test_the_block_ends_with_its_jobs_and_those_that_they_add(from_a_job):
    def function(group, n):
        ran.append(n)
        if n:
            group.submit(coroutine, group, n - 1)

    async def coroutine(group, n):
        await asyncio.sleep(0.001)
        group.map(function, [group], [n])

    def block():
        with pool.group() as group:
            first = group.submit(function, group, 4)
            items = group.map(abs, range(-3, 0))
        return ran.copy(), first.done(), list(items)

    ran = []
    with ThreadPool(1) as pool:
        seen = pool.submit(block).result(PATIENCE) if from_a_job else block()
    assert seen == ([4, 3, 2, 1, 0], True, [3, 2, 1])


@forms
def test_the_first_error_cancels_the_rest_and_is_the_only_one_reported(pool, form):
    work = Endless()
    with pytest.raises(ExceptionGroup) as raised, pool.group() as group:
        work.start(form, pool, group)
        group.submit(fail).result()
    assert ([type(each) for each in raised.value.exceptions], work.stopped) == ([KeyError], True)


@forms
def test_cancel_stops_the_jobs_and_is_no_error(pool, form):
    work = Endless()
    with pool.group() as group:
        work.start(form, pool, group)
        group.cancel()
        late = group.submit(fail)
    assert (work.stopped, late.cancelled(), cancelled()) == (True, True, False)


def test_the_deadline_raises_timeout_error_and_drops_what_is_queued():
    with ThreadPool(1) as pool:
        with pytest.raises(TimeoutError), pool.group(timeout=0.02) as group:
            group.submit(eventually, cancelled)
            queued, items = group.submit(fail), group.map(fail, range(100))
            queued.result()
        with pytest.raises(CancelledError):
            next(items)
        assert pool.submit(cancelled).result(PATIENCE) is False
        assert pool.metrics().failed == 0


def test_a_deadline_ends_the_wait_for_room_and_for_a_busy_pool():
    with ThreadPool(1, max_queue=1) as pool, Blocker(pool.submit):
        with pytest.raises(TimeoutError), pool.group(timeout=0.02) as group:
            futures = [group.submit(fail) for _ in range(3)]
        assert all(future.cancelled() for future in futures)


def test_every_real_error_is_reported_although_the_deadline_has_passed(pool):
    def fail_late(error):
        met.wait(PATIENCE)
        eventually(cancelled)
        raise error

    met = threading.Barrier(3)
    with pytest.raises(ExceptionGroup) as raised, pool.group(PATIENCE) as group:
        group.map(fail_late, [KeyError, OSError])
        met.wait(PATIENCE)
        group._expire()
    assert {type(each) for each in raised.value.exceptions} == {KeyError, OSError}


def test_an_error_of_the_block_cancels_the_jobs(pool):
    work = Endless()
    with pytest.raises(ExceptionGroup) as raised, pool.group() as group:
        work.start("function", pool, group)
        fail()
    assert (raised.group_contains(KeyError), work.stopped) == (True, True)


@pytest.mark.parametrize("where", ["block", "wait"])
def test_ctrl_c_cancels_the_jobs_and_passes_through(pool, where):
    def interrupt():
        eventually(lambda: jobs and jobs[0].watchers)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        eventually(cancelled)

    work, jobs = Endless(), []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), pool.group() as group:
            work.start("function", pool, group)
            if where == "block":
                raise KeyboardInterrupt
            jobs.append(group.submit(interrupt))
    finally:
        signal.signal(signal.SIGINT, before)
    assert work.stopped


def test_an_inner_groups_end_leaves_the_outer_and_other_callers_alone(pool):
    with Blocker(pool.submit) as other, pool.group() as outer:
        with pytest.raises(TimeoutError), pool.group(timeout=0.01) as inner:
            inner.submit(eventually, cancelled)
        after = outer.submit(cancelled)
    assert (after.result(), other.future.result(PATIENCE)) == (False, True)


def test_a_group_takes_jobs_only_inside_its_block(pool):
    group = pool.group()
    with pytest.raises(RuntimeError, match="must be entered"):
        group.submit(int)
    with group:
        pass
    for late in (lambda: group.submit(int)), (lambda: group.map(abs, [1])):
        with pytest.raises(RuntimeError, match="has ended"):
            late()
    with pytest.raises(RuntimeError, match="only once"), group:
        pass


def test_a_group_whose_job_a_shutdown_drops_does_not_seem_to_succeed():
    with ThreadPool(1) as pool, Blocker(pool.submit):
        with pytest.raises(CancelledError, match="shut down"), pool.group() as group:
            group.submit(int)
            pool.shutdown(wait=False, cancel_futures=True)


def test_a_subclass_sees_the_jobs_of_a_group():
    class Doubling(ThreadPool):
        def submit(self, fn, /, *args):
            return super().submit(lambda: 2 * fn(*args))

    work = Endless()
    with Doubling(2) as pool, pool.group() as group:
        assert [group.submit(abs, 1).result(), *group.map(abs, [2])] == [2, 4]
        group.submit(lambda: work.function() or 0)
        assert work.started.wait(PATIENCE)
        group.cancel()
    assert work.stopped


def test_async_with_leaves_the_loop_running(pool):
    async def main():
        async with pool.group() as group:
            futures = group.submit(ran.wait, PATIENCE), group.submit(asyncio.sleep, 0, 7)
            asyncio.get_running_loop().call_soon(ran.set)
        return [future.result(0) for future in futures]

    ran = threading.Event()
    assert asyncio.run(main()) == [True, 7]


@pytest.mark.parametrize(
    ("cause", "error"),
    [("error", ExceptionGroup), ("deadline", TimeoutError), ("task", asyncio.CancelledError)],
)
def test_an_async_block_is_cancelled_with_its_jobs(pool, cause, error):
    async def main():
        task = asyncio.current_task()
        with pytest.raises(error):
            async with pool.group(timeout=0.01 if cause == "deadline" else None) as group:
                work.start("function", pool, group)
                if cause == "error":
                    group.submit(fail)
                elif cause == "task":
                    task.cancel()
                await asyncio.Event().wait()
        return work.stopped, task.cancelling()

    work = Endless()
    assert asyncio.run(main()) == (True, cause == "task")


def test_a_plain_with_is_refused_on_a_workers_loop(pool):
    async def job():
        with pool.group():
            pass

    with pytest.raises(RuntimeError, match="async with"):
        pool.submit(job).result(PATIENCE)


def test_a_query_is_stopped_and_rolled_back_and_a_wait_for_a_connection_ends(pool, tmp_path):
    def query():
        with connections.acquire() as conn:
            conn.execute("insert into items values (1)")
            started.set()
            conn.execute(ENDLESS)

    started = threading.Event()
    with Pool(SQLite(tmp_path / "db"), max_total=1, acquire_timeout=None) as connections:
        with connections.acquire() as conn:
            conn.execute("create table items (n)")
        with pool.group() as group:
            running = group.submit(query)
            assert started.wait(PATIENCE)
            waiting = group.submit(query)
            eventually(lambda: connections.metrics().waiting)
            group.cancel()
        assert type(waiting.exception()) is type(running.exception()) is CancelledError
        assert isinstance(running.exception().__cause__, sqlite3.OperationalError)
        with connections.acquire() as conn:
            assert conn.execute("select count(*) from items").fetchone() == (0,)
