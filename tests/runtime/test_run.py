"""`shardpool.run`."""

import asyncio
import contextvars
import inspect
import math
from datetime import timedelta

import pytest

from shardpool._runtime.loops.companions import companion_loop
from shardpool._runtime.loops.run import run
from tests.support.threads import run_script


async def fail(error):
    raise error


def test_a_coroutine_runs_on_the_callers_companion():
    async def running_loop():
        return asyncio.get_running_loop()

    assert run(running_loop()) is companion_loop()


@pytest.mark.parametrize("kind", [ValueError, TimeoutError, SystemExit, KeyboardInterrupt])
def test_the_coroutines_own_error_passes_through_unchanged(kind):
    error = kind()
    with pytest.raises(kind) as raised:
        run(fail(error), timeout=10)
    assert raised.value is error
    assert run(asyncio.sleep(0, "alive")) == "alive"


def test_the_coroutine_sees_a_copy_of_the_callers_context():
    variable = contextvars.ContextVar("variable")

    async def swap():
        return variable.set("changed").old_value

    variable.set("mine")
    assert run(swap()) == variable.get() == "mine"


@pytest.mark.parametrize("timeout", [0, 0.01, timedelta(milliseconds=10)], ids=str)
def test_a_timeout_is_raised_once_the_coroutine_has_ended(timeout):
    async def slow_to_clean_up():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)

    coro = slow_to_clean_up()
    with pytest.raises(TimeoutError, match="did not finish"):
        run(coro, timeout)
    assert inspect.getcoroutinestate(coro) == inspect.CORO_CLOSED


def test_an_error_while_cleaning_up_is_the_timeouts_cause():
    async def clumsy():
        try:
            await asyncio.Event().wait()
        finally:
            raise ValueError

    with pytest.raises(TimeoutError) as raised:
        run(clumsy(), 0.1)
    assert isinstance(raised.value.__cause__, ValueError)


@pytest.mark.parametrize("timeout", [None, math.inf, timedelta.max], ids=str)
def test_a_timeout_may_be_endless(timeout):
    assert run(asyncio.sleep(0.001, 7), timeout) == 7


@pytest.mark.parametrize(
    ("timeout", "kind"), [(-1, ValueError), (math.nan, ValueError), ("5", TypeError)]
)
def test_a_bad_timeout_is_refused_and_the_coroutine_closed(timeout, kind):
    coro = asyncio.sleep(0)
    with pytest.raises(kind, match="timeout"):
        run(coro, timeout)
    assert inspect.getcoroutinestate(coro) == inspect.CORO_CLOSED


@pytest.mark.parametrize("outer", [run, asyncio.run])
def test_a_running_loop_is_refused_and_the_coroutine_closed(outer):
    coro = asyncio.sleep(0)

    async def main():
        run(coro)

    with pytest.raises(RuntimeError, match="use await"):
        outer(main())
    assert inspect.getcoroutinestate(coro) == inspect.CORO_CLOSED


def test_a_function_that_was_not_called_is_refused():
    with pytest.raises(TypeError, match=r"run\(main\(\)\)"):
        run(fail)


def test_ctrl_c_cancels_the_coroutine_and_waits_for_it():
    printed = run_script("""
        import asyncio, signal, threading
        from shardpool._runtime.loops.run import run

        async def main():
            try:
                # A signal just before the caller blocks would be seen only after the wait.
                await asyncio.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                print("cancelled")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            run(main(), timeout=10)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert printed.split() == ["cancelled", "interrupted"]


def test_a_signal_anywhere_leaves_no_coroutine_running():
    printed = run_script("""
        import asyncio, inspect
        from shardpool._runtime.loops.run import run
        from tests.support.threads import at_each_step

        def interrupt():
            raise KeyboardInterrupt

        run(asyncio.sleep(0))
        steps = 0
        for intruded in at_each_step(interrupt):
            steps += 1
            coro = asyncio.sleep(0.005)
            with intruded:
                run(coro)
            assert inspect.getcoroutinestate(coro) in (inspect.CORO_CREATED, inspect.CORO_CLOSED)
            coro.close()
        print(steps)
    """)
    assert int(printed) > 5
