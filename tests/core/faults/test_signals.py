"""A signal handler that raises in the main thread gives no connection two holders, and costs no
place. A lease that the caller never got to bind is counted as leaked.
"""

import gc
import logging
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shardpool import PoolTimeout, Reservoir
from tests.core.faults.checks import OFTEN, assert_full_capacity, cap
from tests.core.faults.processes import in_new_process
from tests.support import backend
from tests.support.backend import CHECKS
from tests.support.rig import Rig
from tests.support.scripts import run_here, visit
from tests.support.threads import PATIENCE, at_each_step, eventually

PLACES = 2
each_pool = pytest.mark.parametrize(
    ("kind", "parks"),
    [("threads", False), ("threads", True), ("hooked-threads", True), ("bound-threads", False)],
)


def start(kind, parks):
    def report_all_but_interruptions(unraisable):
        if unraisable.exc_type is not KeyboardInterrupt:  # Python drops those of a finalizer
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_all_but_interruptions
    logging.getLogger("shardpool").addHandler(logging.NullHandler())
    gc.freeze()  # so that collections are quick
    rig = Rig(kind)
    rig.start(0, hooks=CHECKS, reservoir=Reservoir(PLACES) if parks else None, **cap(rig, PLACES))
    return rig


def touch(rig, conn):
    rig.backend.hold(conn, "the main thread")
    conn.holder = None


def use_every_place(rig):
    leases = [rig.pool.acquire(PATIENCE) for _ in range(PLACES)]
    assert len({lease.conn for lease in leases}) == PLACES
    for lease in leases:
        touch(rig, lease.conn)
        lease.release()


def finish(rig):
    use_every_place(rig)
    if rig.pool.config.reservoir:
        rig.expect(parked=PLACES)
    assert rig.pool.close(PATIENCE), rig.pool.metrics()
    if rig.kind == "bound-threads":
        # Its dials and closes run on this thread too, so the backend may not hear of their ends.
        metrics = rig.pool.metrics()
        assert (metrics.live, metrics.created) == (0, metrics.closed + metrics.taken)
        rig.check()
    else:
        rig.finish()


def reuse(rig, step):
    with step, rig.pool.acquire() as conn:
        touch(rig, conn)


def dial_and_discard(rig, step):
    rig.pool.acquire().discard()
    with rig.pool.acquire(), step, (lease := rig.pool.acquire()):
        lease.discard()


def be_refused(rig, step):
    with rig.pool.acquire(), rig.pool.acquire(), suppress(PoolTimeout), step, rig.pool.acquire(0):
        pass


def interrupt_each_step(kind, parks):
    def interrupt():
        raise KeyboardInterrupt

    def nothing_is_leased():
        metrics = rig.pool.metrics()
        return metrics.live == metrics.idle

    rig = start(kind, parks)
    for call in (reuse,) if parks else (reuse, dial_and_discard, be_refused):
        for step in at_each_step(interrupt):
            use_every_place(rig)
            call(rig, step)
            if not nothing_is_leased():
                gc.collect()
    finish(rig)


@each_pool
def test_an_interruption_at_any_step_costs_no_place(kind, parks):
    in_new_process(interrupt_each_step, kind, parks)


def use_another_pool_at_each_step():
    rig, other = start("threads", False), start("threads", False)
    for step in at_each_step(lambda: other.pool.acquire().discard()):
        with step:
            rig.pool.acquire().discard()
    finish(rig)


def test_a_handler_may_use_a_pool_at_any_step():
    in_new_process(use_another_pool_at_each_step)


def interrupt_at_random(kind, parks):
    def set_timer():  # for one signal: a timer that repeats would interrupt its own handler
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))

    def interrupt(_, frame):
        stack = (each.f_code for each, _ in traceback.walk_stack(frame))
        books = (code is touch.__code__ or code.co_filename == backend.__file__ for code in stack)
        if any(books):  # the backend's books must stay whole
            set_timer()
        else:
            armed.clear()
            raise KeyboardInterrupt

    def work_until_interrupted():  # in its own frame: on 3.13 a signal can slip out of a `with`
        armed.append(None)
        set_timer()
        while armed:
            with rig.pool.acquire() as conn:
                touch(rig, conn)

    def compete():
        while not stop.is_set():
            run_here(visit(rig.pool, rig.backend, 0.0002))

    rig, stop, rng = start(kind, parks), threading.Event(), random.Random(1)
    armed = []  # holds something until the next interruption; the main thread's alone
    use_every_place(rig)  # asyncio warns if it is interrupted in making this thread's loop
    signal.signal(signal.SIGALRM, interrupt)
    with ThreadPoolExecutor(2) as threads:
        rivals = [threads.submit(compete) for _ in range(2)]
        try:
            for _ in range(150):
                with suppress(KeyboardInterrupt):
                    work_until_interrupted()
                gc.collect()  # while unarmed: no finalizer can guard its own first step
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            stop.set()
    for rival in rivals:
        rival.result()
    gc.collect()
    finish(rig)


@pytest.mark.long
@each_pool
def test_a_timer_signal_under_contention_gives_no_connection_two_holders(kind, parks):
    in_new_process(interrupt_at_random, kind, parks)


@pytest.mark.kinds("bound-threads")
def test_an_interruption_in_a_refill_on_the_callers_thread_is_not_swallowed(rig):
    a = rig.start(max_size=PLACES, min_idle=PLACES, reap_interval=OFTEN)
    a.do(rig.pool.warm)
    rig.backend.fail("connect", error=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        a.discard(a.acquire())
        eventually(lambda: a.use() and rig.backend.calls["connect"] > PLACES)
    assert_full_capacity(rig, a)
