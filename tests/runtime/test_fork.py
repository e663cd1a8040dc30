"""A forked child gets a whole pool of its own, and leaves its parent's sockets alone.

The server is in the test's process, out of the forks' reach.
"""

import gc
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardpool
from shardpool import Manager, Pool, PoolError, Reservoir, ThreadPool
from shardpool._engine import advance_clock
from shardpool._runtime.lost_threads import wait_until_asleep
from tests.core.faults.processes import RUNNERS, ask, echo, in_new_process, tcp_pool
from tests.support.forks import FORKS
from tests.support.scripts import done
from tests.support.tag_server import TagServer
from tests.support.threads import PATIENCE, eventually, run_script

PLACES = 3


async def acquire(pool):
    return await done(pool.acquire(PATIENCE))


async def release(lease):
    await done(lease.release())


async def use_every_place(pool):
    leases = [await acquire(pool) for _ in range(PLACES)]
    for lease in leases:
        await echo(lease.conn, b"every-place")
        await release(lease)


def assert_succeeds(child):
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def fork_once(way, port):
    def use_one_then_sleep():
        run(ask(pool))
        together.wait()
        together.wait()
        run(ask(pool))

    run, together = RUNNERS[way], threading.Barrier(2, timeout=4 * PATIENCE)
    pool = tcp_pool(way, port, max_total=PLACES, reap_interval=0.005)
    lease = run(acquire(pool))
    (other := threading.Thread(target=use_one_then_sleep)).start()
    together.wait()

    if not (child := os.fork()):
        signal.alarm(3 * PATIENCE)
        assert (pool.metrics().created, pool.metrics().live) == (0, 0)
        run(use_every_place(pool))
        run(release(lease))
        del lease
        gc.collect()
        assert (pool.metrics().created, pool.metrics().idle) == (PLACES, PLACES)
        advance_clock(601)
        eventually(lambda: pool.metrics().closed == PLACES)
        sys.exit()

    assert_succeeds(child)
    together.wait()
    other.join()
    run(echo(lease.conn))
    run(release(lease))
    metrics = pool.metrics()
    assert (metrics.created, metrics.idle, metrics.recycle_failures) == (2, 2, 0)


@pytest.mark.parametrize("way", ["threads", "companions"])
def test_a_child_has_full_capacity_and_a_reaper_and_leaves_the_parents_sockets_alone(way):
    with TagServer() as server:
        in_new_process(fork_once, way, server.port)
        assert (server.accepted, server.requests) == (2 + PLACES, 3 + PLACES)


def fork_under_load(way, port, forks):
    def load(tag):
        while not stop.wait(0.001):
            run(ask(pool, tag))

    def be_a_child(collects):
        signal.alarm(3 * PATIENCE)
        try:
            run(use_every_place(pool))
            assert pool.metrics().created == PLACES
            if collects:
                gc.collect()
        except BaseException:
            traceback.print_exc()  # which fails the test
        os._exit(0)

    run, stop = RUNNERS[way], threading.Event()
    pool = tcp_pool(way, port, max_total=PLACES, max_uses=20, reservoir=Reservoir(1))
    run(ask(pool))  # a fork in the middle of an import is no fault of the pool's
    with ThreadPoolExecutor(PLACES + 1) as threads:
        loads = [threads.submit(load, b"parent-%d" % n) for n in range(PLACES + 1)]
        try:
            for number in range(forks):
                assert_succeeds(os.fork() or be_a_child(collects=number % 20 == 0))
        finally:
            stop.set()
    for each in loads:
        each.result()
    run(use_every_place(pool))
    metrics = pool.metrics()
    assert (metrics.recycle_failures, metrics.poisoned) == (0, 0)
    assert metrics.expired_by_uses


@pytest.mark.long
@pytest.mark.parametrize(("way", "forks"), [("threads", 200), ("companions", 40)])
def test_forks_under_load_harm_neither_side(way, forks):
    with TagServer() as server:
        in_new_process(fork_under_load, way, server.port, forks)
        assert server.overlaps == 0


class Stamped(Manager):
    """A connection is the id of the process that opened it. Any call for another's is noted."""

    def __init__(self):
        self.foreign = []

    def connect(self):
        return [os.getpid()]

    def touch(self, conn, *_):
        if conn != [os.getpid()]:
            self.foreign.append(conn)

    recycle = commit = reset = disconnect = disown = touch


def in_child(how, body):
    if not (child := FORKS[how]()):
        signal.alarm(PATIENCE)
        try:
            body()
            gc.collect()  # which waits for ever for a thread that was running at the fork
        except BaseException:
            traceback.print_exc()  # which fails the test
        os._exit(0)
    assert_succeeds(child)


def fork_straight_after_each_call(how):
    def use():
        with pool.acquire() as conn:
            assert conn == [os.getpid()]

    def use_on_threads():
        together = threading.Barrier(4, timeout=PATIENCE)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: (together.wait(), use()), range(4)))
        assert pool.metrics().acquires == 4

    def end_the_parents_leases():
        for call in (lambda: leases[0].conn, leases[0].__enter__, leases[0].take):
            with pytest.raises(PoolError, match="before a fork"):
                call()
        leases[0].__exit__(None, None, None)
        leases[1].discard()
        leases.clear()
        use()

    def close():
        assert pool.close(wait=PATIENCE)

    def child(body):
        in_child(how, lambda: (body(), manager.foreign and pytest.fail("used the parent's")))

    for options in ({}, {"max_total": 4, "reservoir": Reservoir(2)}):
        pool = Pool(manager := Stamped(), **options)
        child(use)
        leases = [pool.acquire() for _ in range(3)]
        child(end_the_parents_leases)
        for body in (use, use_on_threads, close, lambda: child(use)):
            pool.acquire().discard()
            use()
            child(body)
            pool.metrics()
            child(body)
        while leases:
            leases.pop().release()
        assert pool.close(wait=PATIENCE)


@pytest.mark.parametrize("how", FORKS)
def test_however_it_was_forked_a_child_leaves_its_parents_connections_alone(how):
    in_new_process(fork_straight_after_each_call, how)


def fork_beside_idle_threads(how, port):
    def work():
        assert threads.submit(os.getpid).result(PATIENCE) == os.getpid()
        shardpool.run(ask(pool))
        assert pool.metrics().acquires == 1

    async def native_id():
        return threading.get_native_id()

    pool, threads = tcp_pool("companions", port), ThreadPool(1)
    work()
    wait_until_asleep(
        [threads.submit(threading.get_native_id).result(), shardpool.run(native_id())]
    )
    in_child(how, work)
    shardpool.run(ask(pool))
    assert shardpool.run(pool.close(PATIENCE))


@pytest.mark.parametrize("how", FORKS)
def test_however_it_was_forked_a_child_has_its_own_loops_and_workers(how):
    with TagServer() as server:
        in_new_process(fork_beside_idle_threads, how, server.port)
        assert server.accepted == 2


JAMMED_CHILD = """
import importlib, os, signal, sys
from tests.support.inherited import jam

outlives_its_import = importlib._bootstrap._get_module_lock("long_gone")

# Before shardpool is imported, so that this hook runs before its own.
os.register_at_fork(after_in_child=lambda: (signal.alarm({patience}), jam(*shared)))

from tests.core.faults.processes import RUNNERS, ask, tcp_pool
from tests.runtime.test_fork import assert_succeeds

run, pool = RUNNERS[{way!r}], tcp_pool({way!r}, {port}, max_uses=1)
run(ask(pool))
shared = [
    value
    for module in list(sys.modules.values()) if module.__name__.startswith("shardpool.")
    for name, value in vars(module).items() if type(value) in (dict, set) and name.islower()
    if not name.startswith("__") and name not in ("_pools", "_living")  # a documented limit
]
assert shared
if not (child := os.fork()):
    run(ask(pool))
    print(pool.metrics().closed, flush=True)
    os._exit(0)
assert_succeeds(child)
del outlives_its_import
"""


@pytest.mark.parametrize("way", RUNNERS)
def test_a_child_may_inherit_the_shared_tables_locked(way):
    with TagServer() as server:
        assert run_script(JAMMED_CHILD.format(way=way, port=server.port, patience=PATIENCE)) == "1"


def collect_before_any_call():
    """The child's own threads take over the stacks of ours, and then it collects."""

    def overwrite_a_stack():
        together.wait()
        repr(nested)

    def use_threads():
        threads = [threading.Thread(target=overwrite_a_stack) for _ in range(together.parties)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    together, nested = threading.Barrier(6, timeout=PATIENCE), []
    for _ in range(200):
        nested = [nested]
    with Pool(Stamped()) as pool, pool.acquire():
        in_child("c", use_threads)


def test_a_child_may_collect_before_it_calls_any_pool():
    in_new_process(collect_before_any_call)


INTERRUPTED_COLLECTION = """
import _thread, gc, operator, shardpool

class Plain(shardpool.Manager):
    connect = object

with shardpool.Pool(Plain()) as pool, pool.acquire():
    gc.collect()
    try:
        list(map(operator.call, [_thread.interrupt_main, gc.collect]))  # with no step between them
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_a_ctrl_c_that_comes_as_a_collection_begins_is_not_lost():
    assert run_script(INTERRUPTED_COLLECTION) == "interrupted"
