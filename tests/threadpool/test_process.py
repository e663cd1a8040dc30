"""The thread pool through fork, exit, signals and finalizers."""

import pytest

from tests.support.threads import run_script


def test_shutdown_leaves_no_thread_or_descriptor():
    printed = run_script("""
        import asyncio, os, threading
        from shardpool._threadpool import ThreadPool

        before = os.listdir("/dev/fd")
        with ThreadPool(4) as pool:
            pool.broadcast(asyncio.to_thread, int)
            print(len(os.listdir("/dev/fd")) > len(before))
        print(threading.active_count(), os.listdir("/dev/fd") == before)
    """)
    assert printed.split() == ["True", "1", "True"]


def test_exit_finishes_coroutines():
    printed = run_script("""
        import asyncio
        from shardpool._threadpool import ThreadPool

        async def job():
            await asyncio.sleep(0.05)
            await asyncio.to_thread(print, "finished")

        kept = ThreadPool(2)
        kept.submit(asyncio.sleep, 0.05)
        ThreadPool(2).submit(job)
    """)
    assert printed == "finished"


def test_a_forked_child_has_an_empty_pool_and_leaves_the_parents_alone():
    printed = run_script("""
        import asyncio, gc, os, sys, threading
        from shardpool._threadpool import ThreadPool

        pool, closed = ThreadPool(1, max_queue=2), ThreadPool(1)
        closed.shutdown()
        release = threading.Event()
        sleeper = pool.submit(asyncio.sleep, 60)
        pool.submit(release.wait)
        pool.submit(print, "shared")
        pool.submit_to(0, print, "keyed")
        if os.fork() == 0:
            sleeper.cancel()
            assert pool.submit(asyncio.sleep, 0, 7).result() == 7
            worker = pool.submit(threading.current_thread).result()
            del pool, sleeper
            gc.collect()
            worker.join()
            try:
                closed.submit(int)
            except RuntimeError:
                sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        print(pool.submit(asyncio.sleep, 0, "awake").result(), sleeper.cancel())
        release.set()
    """)
    assert printed.split() == ["7", "awake", "True", "shared", "keyed"]


def test_a_child_forked_by_a_job_runs_none_of_the_parents_jobs():
    printed = run_script("""
        import asyncio, os, threading
        from shardpool._threadpool import ThreadPool

        def fork():
            release.wait()
            if os.fork():
                return os.wait()[1]
            worker = threading.current_thread()
            threading.Thread(target=lambda: (worker.join(), os._exit(0))).start()

        release = threading.Event()
        with ThreadPool(1) as pool:
            pool.submit(asyncio.sleep, 0).result()
            forked = pool.submit(fork)
            pool.submit(os.write, 1, b"shared ")
            pool.submit_to(0, os.write, 1, b"keyed ")
            release.set()
        print(forked.result())
    """)
    assert printed == "shared keyed 0"


def test_forks_under_load_give_usable_pools():
    printed = run_script("""
        import asyncio, os, threading
        from shardpool._threadpool import ThreadPool

        def use():
            return pool.submit(int).result() + pool.submit(asyncio.sleep, 0, 7).result()

        def load():
            while not stop.is_set():
                use()

        pool, stop = ThreadPool(2), threading.Event()
        use()
        loader = threading.Thread(target=load)
        loader.start()
        codes = set()
        for _ in range(20):
            if os.fork() == 0:
                os._exit(use())
            codes.add(os.waitstatus_to_exitcode(os.wait()[1]))
        stop.set()
        loader.join()
        print(codes)
    """)
    assert printed == "{7}"


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("fn", ["int", "asyncio.sleep"])
@pytest.mark.parametrize(
    "intrusion", ["raise KeyboardInterrupt", "accepted.append(pool.submit(fn, 0))"]
)
def test_a_signal_or_a_finalizer_anywhere_in_submit_does_no_harm(intrusion, fn, warm):
    printed = run_script(f"""
        import asyncio, threading
        from concurrent.futures import wait
        from shardpool._threadpool import ThreadPool
        from tests.support.threads import at_each_step

        def intrude():
            {intrusion}

        fn, steps = {fn}, 0
        for intruded in at_each_step(intrude):
            steps += 1
            accepted, barrier = [], threading.Barrier(2)
            with ThreadPool(2, max_queue=4) as pool:
                if {warm}:
                    wait(pool.broadcast(fn, 0))
                with intruded:
                    accepted.append(pool.submit(fn, 0))
                accepted += [pool.submit(barrier.wait, 10) for _ in range(2)]
                accepted += pool.broadcast(fn, 0)
                for future in accepted:
                    future.result(10)
        print(steps)
    """)
    assert int(printed) > 10


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("cancel", [False, True], ids=["finishing", "cancelling"])
@pytest.mark.parametrize(
    "call",
    [
        "pool.submit(int).result(10)",
        "pool.submit(asyncio.sleep, 0).result(10)",
        "[each.result(10) for each in pool.broadcast(int)]",
        "list(pool.map(abs, range(3), timeout=10))",
    ],
)
def test_a_signal_handler_may_shut_down_anywhere_in_a_submit_or_a_wait(call, cancel, warm):
    printed = run_script(f"""
        import asyncio, threading
        from concurrent.futures import CancelledError, wait
        from shardpool._threadpool import ThreadPool
        from tests.support.threads import at_each_step

        steps = 0
        for intruded in at_each_step(lambda: pool.shutdown(cancel_futures={cancel})):
            steps += 1
            with ThreadPool(2, max_queue={None if "map" in call else 4}) as pool:
                if {warm}:
                    wait(pool.broadcast(asyncio.sleep, 0))
                try:
                    with intruded:
                        {call}
                except (RuntimeError, CancelledError):
                    assert pool.closed
            for thread in threading.enumerate()[1:]:
                thread.join()
        print(steps)
    """)
    assert int(printed) > 10


@pytest.mark.parametrize("pools", ["[ThreadPool(2)] * 2", "ThreadPool(1), ThreadPool(1)"])
def test_a_pool_ends_although_it_is_the_default_executor_of_a_workers_loop(pools):
    printed = run_script(f"""
        import asyncio
        from shardpool._threadpool import ThreadPool

        async def use(executor):
            asyncio.get_running_loop().set_default_executor(executor)
            return await asyncio.to_thread(pow, 2, 3)

        first, second = {pools}
        with first, second:
            print(first.submit(use, second).result(), second.submit(use, first).result())
    """)
    assert printed == "8 8"


def test_a_loop_that_never_got_a_thread_is_closed_at_shutdown():
    printed = run_script("""
        import asyncio, os, threading
        from shardpool._threadpool import ThreadPool

        def refuse(_):
            raise RuntimeError("can't start new thread")

        before = os.listdir("/dev/fd")
        with ThreadPool(1) as pool:
            pool.submit(int).result()
            threading.Thread.start = refuse
            try:
                pool.submit(asyncio.sleep, 0)
            except RuntimeError as error:
                print(error, pool.submit(lambda: asyncio.sleep(0)).exception())
        print(os.listdir("/dev/fd") == before)
    """)
    assert printed.splitlines() == ["can't start new thread can't start new thread", "True"]


def test_a_child_forked_by_a_mapped_item_runs_no_other_item():
    printed = run_script("""
        import os, threading
        from shardpool._threadpool import ThreadPool

        def item(n):
            if n != 1:
                return os.write(1, b"%d " % n)
            if os.fork():
                return os.wait()
            worker = threading.current_thread()
            threading.Thread(target=lambda: (worker.join(), os._exit(0))).start()

        with ThreadPool(1) as pool:
            pool.map(item, range(4))
    """)
    assert printed == "0 2 3"
