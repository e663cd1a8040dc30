"""Who holds a connection: `holders()`, the text of a timeout, and what `diagnose()` makes of it."""

import asyncio
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shardpool import AsyncPool, Pool, PoolTimeout
from shardpool._engine import advance_clock
from shardpool._runtime import stacks
from shardpool.adapters import TaskLease, pin
from tests.support.backend import Backend, make_manager
from tests.support.threads import PATIENCE, eventually, on_new_thread

both = pytest.mark.kinds("threads", "loops")


@pytest.fixture
def pool():
    with Pool(make_manager(Backend()), max_total=1, name="db") as pool:
        yield pool


def hold_in_a_view(rig, actor):
    """Start a view that holds a connection from a hit, and give what lets it end."""
    actor.use()
    gate = rig.backend.hang("nothing")

    def slow_view():
        with rig.pool.acquire():
            gate.block()

    async def pieces():
        async with rig.pool.acquire():
            yield await gate.wait()

    async def slow_view_in_a_task():
        asyncio.current_task().set_name("request-7")
        async for _ in pieces():
            pass

    actor.do(setattr, actor.thread, "name", "web-1")
    done = actor.start(slow_view_in_a_task if rig.awaiting else slow_view)
    gate.reached()
    return lambda: (gate.open(), done.result(PATIENCE))


def timeout_of(actor):
    with pytest.raises(PoolTimeout) as raised:
        actor.acquire(0)
    return str(raised.value)


def codes(pool):
    return [each.code for each in pool.diagnose() if each.code != "gil-enabled"]


@both
def test_a_holder_is_listed_and_named_in_a_timeout(rig):
    a, b = rig.start(2, max_total=1, name="db")
    end = hold_in_a_view(rig, a)
    advance_clock(7)
    eventually(lambda: rig.pool.holders()[0].where)
    [holder] = rig.pool.holders()
    assert (holder.pool, holder.thread, holder.activity) == ("db", "web-1", "busy")
    assert holder.task == ("request-7" if rig.awaiting else None)
    assert holder.where.startswith("wait (" if rig.awaiting else "block (")
    assert 7 <= holder.seconds <= rig.pool.metrics().oldest_lease_seconds < 7 + PATIENCE
    assert "the longest holder is " in (message := timeout_of(b))
    assert "thread 'web-1', for " in message
    assert rig.awaiting or f"now in {holder.where}" in message
    assert codes(rig.pool) == ["long-holds"]
    end()
    assert (rig.pool.holders(), rig.pool.metrics().oldest_lease_seconds) == ([], 0)
    assert codes(rig.pool) == ["long-holds"]  # the timeout is still explained


def test_a_short_hold_leaves_the_blame_with_the_limit(pool):
    with pool.acquire(), suppress(PoolTimeout):
        pool.acquire(0)
    assert codes(pool) == ["oversubscribed"]


def test_an_idle_worker_is_named_with_where_it_dialled(pool):
    def write_audit_row():
        return pool.acquire()

    with ThreadPoolExecutor(1, thread_name_prefix="audit") as executor:
        lease = executor.submit(write_audit_row).result()
        eventually(lambda: pool.holders()[0].activity == "idle")
        [holder] = pool.holders()
        assert (holder.thread, holder.where) == ("audit_0", None)
        assert holder.taken_at.startswith("write_audit_row (")
        assert codes(pool) == []
        advance_clock(6)
        assert codes(pool) == ["long-holds"]  # though nobody has waited yet
    eventually(lambda: pool.holders()[0].activity == "ended")
    assert "thread 'audit_0'" in str(pool.holders()[0])
    lease.release()


def test_an_adopted_shard_takes_its_new_threads_name(pool):
    on_new_thread(lambda: pool.acquire().release())
    with ThreadPoolExecutor(1, thread_name_prefix="second") as executor:
        lease = executor.submit(pool.acquire).result()
    assert pool.holders()[0].thread == "second_0"
    lease.release()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_coroutine_on_a_sync_pool_is_named_by_its_task(pool, blocking):
    async def handler():
        lease = pool.acquire() if blocking else (await TaskLease.acquire(pool)).lease
        return lease, pool.holders()

    async def main():
        return await asyncio.create_task(handler(), name="request-9")

    for _ in range(2):  # so that the shard has seen its thread with no loop
        pool.acquire().release()
    lease, [holder] = asyncio.run(main())
    assert (holder.task, holder.where.partition(" ")[0]) == ("request-9", "handler")
    gc.collect()
    assert [(each.task, each.activity) for each in pool.holders()] == [("request-9", "ended")]
    lease.release()
    with pool.acquire():
        assert pool.holders()[0].task is None


@pytest.mark.kinds("loops")
def test_a_task_that_blocks_its_loop_is_found_on_the_threads_stack(rig):
    a, gate = rig.start(), rig.backend.hang("nothing")

    async def blocker():
        async with rig.pool.acquire():
            gate.block()

    a.start(blocker)
    gate.reached()
    assert rig.pool.holders()[0].where.startswith("block (")


def test_a_task_that_has_ended_is_still_named():
    async def main():
        async with AsyncPool(make_manager(Backend(), awaiting=True)) as pool:
            lease = await (task := asyncio.create_task(pool.acquire(), name="forgetful"))
            assert "task 'forgetful'" in (text := str(*pool.holders()))
            assert "which has ended" in text
            del task
            await asyncio.sleep(0)
            assert [(each.task, each.activity) for each in pool.holders()] == [("?", "ended")]
            await lease.release()

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_lease_that_only_its_ended_task_holds_is_collected():
    async def main():
        async with AsyncPool(make_manager(Backend(), awaiting=True), max_total=1) as pool:
            for _ in range(2):  # after a dial, and on a hit
                await asyncio.create_task(pool.acquire(PATIENCE))
                await asyncio.sleep(0)
                gc.collect()
                await (await pool.acquire(PATIENCE)).release()
            assert pool.metrics().leaked == 2

    asyncio.run(main())


def test_a_pin_is_shown_counted_once_and_blamed(pool):
    for _ in range(2):
        with (lease := pool.acquire()):
            assert pool.holders()[0].pinned is None
            pin(lease, "a session setting")
            pin(lease, "a temporary table")
            with pytest.raises(PoolTimeout, match="pinned by a session setting"):
                pool.acquire(0)
            assert codes(pool) == ["frequent-pinning"]
    pool.acquire().discard()
    assert pool.metrics().pins == 2


@pytest.mark.kinds("threads")
def test_a_storm_of_timeouts_reads_the_stacks_once(rig, monkeypatch):
    a, b = rig.start(2, max_total=1)
    hold_in_a_view(rig, a)
    reads, read = [], stacks.of_threads
    monkeypatch.setattr(stacks, "of_threads", lambda: reads.append(None) or read())
    monkeypatch.setattr("shardpool._ops.holders.LongestHolder.FRESH_FOR", 10 * PATIENCE)
    assert all("now in block (" in timeout_of(b) for _ in range(100))
    assert len(reads) == 1


def test_the_applications_call_is_preferred_to_any_librarys():
    driver = stacks.Call("/env/site-packages/psycopg/waiting.py", 1, "wait")
    package = stacks.Call("/env/site-packages/shop/views.py", 2, "basket")
    own, standard = stacks.Call("/srv/app.py", 3, "view"), stacks.Call(threading.__file__, 4, "run")
    assert stacks.place([driver, package, own, standard]) == "view (/srv/app.py:3)"
    assert stacks.place([standard, driver, package]) == str(package)
    assert stacks.place([standard]) is None


def read_busy_threads(seconds):
    """Read threads that call, yield, raise, start and end all the while. Gives the readings."""
    stop = threading.Event()

    def descend(depth):
        if depth:
            with suppress(ValueError):
                return sum(descend(depth - 1) for _ in range(2))
        return int("x" if not depth and time.monotonic_ns() % 3 == 0 else "1")

    def churn(spawning):
        while not stop.is_set():
            on_new_thread(lambda: descend(3)) if spawning else descend(6)

    threads = [threading.Thread(target=churn, args=[n == 0]) for n in range(3)]
    for thread in threads:
        thread.start()
    readings, deadline = 0, time.monotonic() + seconds
    try:
        while time.monotonic() < deadline + (PATIENCE if readings < 20 else 0):
            found = stacks.of_threads()
            seen = [[call.function for call in found.get(each.ident, [])] for each in threads]
            readings += all("churn" in functions for functions in seen)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    return readings


def test_running_threads_can_be_read():
    assert read_busy_threads(0.2) >= 20


if __name__ == "__main__":
    print(read_busy_threads(float(sys.argv[1])), "readings")
