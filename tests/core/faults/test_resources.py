"""Threads and pools that come and go leave nothing behind, and nothing holds up an exit."""

import asyncio
import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shardpool import PoolTimeout, Reservoir
from tests.core.faults.processes import RUNNERS, ask, echo, footprint, in_new_process, tcp_pool
from tests.support.scripts import done
from tests.support.tag_server import TagServer, silent_port
from tests.support.threads import PATIENCE, eventually, on_new_thread

each_way = pytest.mark.parametrize("way", RUNNERS)

SLACK = {"threads": 4, "descriptors": 12, "objects": 500}
"""Growth that is no leak: lingering helpers, another loop, and cancelled timers."""


def assert_flat(before):
    def growth():
        return {name: size - before[name] for name, size in footprint().items()}

    try:
        eventually(lambda: all(size <= SLACK[name] for name, size in growth().items()))
    except AssertionError:
        raise AssertionError(f"grew by {growth()}") from None


async def close(pool):
    assert await done(pool.close(PATIENCE))


def short_threads(way, total):
    def come_and_go(count):
        for _ in range(count):
            on_new_thread(lambda: run(ask(pool)))

    run = RUNNERS[way]
    with TagServer() as server:
        pool = tcp_pool(way, server.port)
        come_and_go(20)
        before = footprint()
        come_and_go(total - 20)
        assert_flat(before)
        assert pool.metrics().acquires == server.requests == total
        assert pool.metrics().created == server.accepted <= 5
        run(close(pool))
        eventually(lambda: server.open == 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "total"), [("threads", 2000), ("companions", 600), ("own-loops", 200)]
)
def test_short_threads_share_a_few_dials_and_leave_nothing_behind(way, total):
    in_new_process(short_threads, way, total)


def many_threads(way):
    def be_served(number):
        everyone.wait()
        try:
            run(ask(pool, b"%d" % number))
        finally:
            everyone.wait()

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    run, everyone = RUNNERS[way], threading.Barrier(1000, timeout=4 * PATIENCE)
    with TagServer() as server, ThreadPoolExecutor(1000) as threads:
        pool = tcp_pool(way, server.port, max_total=20)
        list(threads.map(be_served, range(1000)))
        assert pool.metrics().acquires == server.requests == 1000
        assert server.peak <= 20
        run(close(pool))
        eventually(lambda: server.open == 0)


@pytest.mark.long
@pytest.mark.parametrize("way", ["threads", "companions"])
def test_a_thousand_live_threads_are_all_served_within_1024_descriptors(way):
    in_new_process(many_threads, way)


def dropped_pools(way, total):
    def use_and_drop(count):
        for number in range(count):
            extras = {"reservoir": Reservoir(1), "leak_timeout": 60} if number % 10 == 0 else {}
            run(ask(tcp_pool(way, server.port, **extras)))
            if number % 100 == 0:
                gc.collect()  # which some builds need in order to free a pool at all

    def all_closed():
        gc.collect()
        return server.open == 0

    run = RUNNERS[way]
    with TagServer() as server:
        use_and_drop(20)
        eventually(all_closed)
        before = footprint()
        use_and_drop(total - 20)
        eventually(all_closed)
        assert server.accepted == total
        assert_flat(before)
        timers = [each for each in gc.get_objects() if type(each) is asyncio.TimerHandle]
        eventually(lambda: all(timer.cancelled() for timer in timers))


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "total"), [("threads", 1000), ("companions", 1000), ("own-loops", 200)]
)
def test_dropped_pools_free_their_connections_timers_and_memory(way, total):
    in_new_process(dropped_pools, way, total)


def leave_everything_open(way, port, silent):
    async def hold_one_and_leave_one_idle():
        lease = await done(pool.acquire())
        await echo(lease.conn)
        await ask(pool)
        return lease

    async def dial(timeout):
        with suppress(PoolTimeout):
            await done(hung.acquire(timeout))

    run = RUNNERS[way]
    pool = tcp_pool(way, port, reap_interval=0.001)
    hung = tcp_pool(way, silent, {"ssl": True, "connect_timeout": None}, max_total=1)
    globals()["held"] = pool, hung, run(hold_one_and_leave_one_idle())
    run(dial(0.05))
    for _ in range(2):
        threading.Thread(target=run, args=[dial(None)], daemon=True).start()
    eventually(lambda: hung.metrics().waiting)
    print("the end")


@each_way
def test_a_script_exits_quietly_with_an_open_pool_a_lease_a_hung_dial_and_a_waiter(way):
    with TagServer() as server, silent_port() as silent:
        assert in_new_process(leave_everything_open, way, server.port, silent) == "the end"
