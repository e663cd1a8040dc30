"""Companion loops. A test that counts them runs in a new interpreter, which has none."""

import asyncio
import contextvars
import gc
import threading
import weakref

import pytest

from shardpool._runtime.loops.companions import (
    companion_loop,
    current_companion_loop,
    new_loop_thread,
    private_loop,
    set_max_loops,
    shared_claim,
)
from shardpool._runtime.loops.run import run
from shardpool._runtime.loops.thread import LoopThread
from tests.support.threads import PATIENCE, eventually, on_new_thread, run_script


def ask(loop, fn):
    async def call():
        return fn()

    return asyncio.run_coroutine_threadsafe(call(), loop).result(PATIENCE)


def test_a_thread_keeps_one_selector_loop_on_a_daemon_thread():
    loop = companion_loop()
    assert isinstance(loop, asyncio.SelectorEventLoop)
    assert companion_loop() is current_companion_loop() is loop
    assert ask(loop, threading.current_thread).daemon


def test_a_loop_is_its_own_threads_companion():
    for loop in companion_loop(), shared_claim().loop:
        assert ask(loop, current_companion_loop) is ask(loop, companion_loop) is loop


def test_the_shared_loop_is_not_claimed():
    assert on_new_thread(lambda: shared_claim().loop and current_companion_loop()) is None


def test_a_private_loop_starts_on_need_is_never_the_shared_one_and_ends_with_its_block():
    def work():
        with private_loop(new_loop_thread("private")):
            assert current_companion_loop() is None
            loop = companion_loop()
            assert shared_claim().loop is not loop
            thread = ask(loop, threading.current_thread)
        return loop.is_closed(), thread.is_alive(), current_companion_loop()

    assert on_new_thread(work) == (True, False, None)


def test_a_loop_starts_in_an_empty_context():
    seen = []
    contextvars.ContextVar("variable").set("the starter's")
    loop_thread = LoopThread("empty", lambda _: seen.append(dict(contextvars.copy_context())))
    loop_thread.start()
    eventually(lambda: seen)  # one that is stopped first makes no call
    loop_thread.stop()
    assert seen == [{}]


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_a_loop_survives_a_callback_that_exits_or_stops_it(kind):
    def leave():
        raise kind

    loop = companion_loop()
    loop.call_soon_threadsafe(leave)
    loop.call_soon_threadsafe(loop.stop)
    assert run(asyncio.sleep(0.001, "alive")) == "alive"


def test_a_loop_holds_its_tasks_until_they_end():
    loop = companion_loop()
    task = ask(loop, lambda: weakref.ref(asyncio.create_task(asyncio.Event().wait())))
    run(asyncio.sleep(0))
    gc.collect()
    assert ask(loop, lambda: task().cancel())
    run(asyncio.sleep(0))
    gc.collect()
    assert task() is None


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), ("8", TypeError), (None, TypeError)])
def test_a_bad_limit_is_refused(limit, kind):
    with pytest.raises(kind, match="set_max_loops"):
        set_max_loops(limit)


def test_nothing_starts_before_it_is_needed_and_ended_threads_pass_their_loop_on():
    printed = run_script("""
        import threading
        from shardpool._runtime.loops.companions import companion_loop, current_companion_loop
        from tests.support.threads import on_new_thread

        print(current_companion_loop(), threading.active_count())
        print(len({on_new_thread(companion_loop) for _ in range(200)}), threading.active_count())
    """)
    assert printed.split() == ["None", "1", "1", "2"]


@pytest.mark.parametrize(
    ("setting", "threads", "expected"), [("", 128, [2] * 64), ("set_max_loops(3)", 10, [3, 3, 4])]
)
def test_past_the_limit_threads_share_evenly(setting, threads, expected):
    printed = run_script(f"""
        import collections, threading
        from shardpool._runtime.loops.companions import companion_loop, set_max_loops

        def work():
            barrier.wait()
            loops.append(companion_loop())
            barrier.wait()

        {setting}
        loops, barrier = [], threading.Barrier({threads})
        threads = [threading.Thread(target=work) for _ in range({threads})]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(sorted(collections.Counter(loops).values()))
    """)
    assert printed == str(expected)


def test_a_dying_thread_can_start_the_shared_loop():
    printed = run_script("""
        import threading
        from shardpool._runtime.loops.companions import shared_claim
        from shardpool._runtime.fork import OnCollect
        from tests.support.threads import on_new_thread

        local, ran = threading.local(), threading.Event()
        farewell = lambda: shared_claim().loop.call_soon_threadsafe(ran.set)
        on_new_thread(lambda: setattr(local, "value", OnCollect(farewell)))
        print(ran.wait(10), [thread.name for thread in threading.enumerate()])
    """)
    assert printed == "True ['MainThread', 'shardpool-loop-0']"


def test_a_forked_child_has_its_own_loops_and_the_parents_still_wake():
    printed = run_script("""
        import asyncio, gc, os, sys
        from shardpool._runtime.loops.companions import (
            companion_loop, current_companion_loop, shared_claim
        )
        from shardpool._runtime.loops.run import run

        inherited = id(companion_loop())
        if os.fork() == 0:
            assert current_companion_loop() is None
            gc.collect()
            assert inherited not in (id(companion_loop()), id(shared_claim().loop))
            sys.exit(run(asyncio.sleep(0, 7)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), run(asyncio.sleep(0, "awake")))
    """)
    assert printed == "7 awake"


@pytest.mark.parametrize(
    "intrusion", ["raise KeyboardInterrupt", "seen.add(companion_loop())", "shared_claim().loop"]
)
def test_a_signal_or_a_finalizer_anywhere_in_a_first_call_does_no_harm(intrusion):
    printed = run_script(f"""
        import asyncio, gc
        from shardpool._runtime.fork import PerProcess
        from shardpool._runtime.loops import companions as _loops
        from shardpool._runtime.loops.companions import companion_loop, shared_claim
        from shardpool._runtime.loops.run import run
        from tests.support.threads import at_each_step, on_new_thread

        def intrude():
            {intrusion}

        gc.disable()  # or an earlier round's finalizers would run, and be interrupted, in this one
        steps = 0
        for intruded in at_each_step(intrude):
            steps += 1
            _loops._registry = PerProcess(_loops._Registry)
            seen = set()
            with intruded:
                seen.add(companion_loop())
            assert seen <= {{companion_loop()}}
            assert run(asyncio.sleep(0, 1)) == on_new_thread(lambda: run(asyncio.sleep(0, 1)))
        print(steps)
    """)
    assert int(printed) > 10


def test_a_real_signal_never_leaves_a_lock_held():
    printed = run_script("""
        import signal, threading
        from shardpool._runtime.locked import locked

        class Guarded:
            _lock = threading.RLock()
            touch = locked(lambda self: None)

        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        def spin():
            global armed
            armed = True
            while True:
                Guarded().touch()

        armed = False
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        for _ in range(500):
            try:
                spin()
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(Guarded._lock._is_owned())
    """)
    assert printed == "False"


def test_the_main_thread_makes_its_loop_where_no_signal_can_strike():
    script = """
        import asyncio, logging, threading, shardpool

        logging.basicConfig(level=logging.DEBUG, handlers=[logging.NullHandler()])
        main = threading.get_ident()
        logging.getLogger("asyncio").addFilter(lambda record: print(record.thread == main))
        shardpool.run(asyncio.sleep(0))
    """
    assert run_script(script) == "False"
