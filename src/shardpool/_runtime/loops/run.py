"""`run`: a coroutine's result, for a thread that has no running loop.

When `run` returns or raises, the coroutine has ended. Only a second interrupt, during the wait for
its cancellation, leaves it behind.
"""

import asyncio
import threading
from collections.abc import Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

from ..._config import Duration, time_limit
from ..cancellation import CancelledError, current, of_task, of_thread
from ..imports import sharing_imports
from .companions import companion_loop

T = TypeVar("T")


def run(coro: Coroutine[Any, Any, T], timeout: Duration | None = None) -> T:
    """Run `coro` on the calling thread's companion loop, and block until it ends.

    It sees a copy of the caller's context variables. After `timeout` seconds it is cancelled, and
    once it has ended `TimeoutError` is raised. A `KeyboardInterrupt` cancels it in the same way,
    and so does the cancellation of the calling job, after which `CancelledError` is raised.
    Inside a running loop this raises `RuntimeError`: use `await` there.
    """
    if not asyncio.iscoroutine(coro):
        raise TypeError(f"run() takes a coroutine, as in run(main()), not {type(coro).__name__}")
    try:
        limit = time_limit("timeout", timeout, zero=True)
        if asyncio._get_running_loop() is not None:
            raise RuntimeError("run() would block the running event loop: use await instead")
        call = _Call(coro, loop := companion_loop())
    except BaseException:
        coro.close()
        raise
    try:
        return sharing_imports(
            partial(call.run, limit), lambda: asyncio._get_running_loop() is loop
        )
    finally:
        del call  # or an error's traceback would lead back to the task that holds the error


class _Call(Generic[T]):
    """One coroutine's trip to a loop. The loop writes the fields, and the caller reads them after.

    It waits on a bare lock, because a signal can leave an `Event` or a `Future` locked.
    """

    __slots__ = ("_coro", "_loop", "_task", "_cut_short", "_ended", "_gate")

    def __init__(self, coro: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> None:
        self._coro = coro
        self._loop = loop
        self._task: asyncio.Task[T] | None = None
        self._cut_short = False
        self._ended = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def run(self, limit: float | None) -> T:
        context, cancel = copy_context(), partial(self._loop.call_soon_threadsafe, self._cancel)
        if (job := current() or (of_thread.job and of_thread.job())) is not None:
            context.run(of_task.set, job)  # so that the pools treat the coroutine as that job
        spared = job is None or job.cancelled  # a job that is cancelled already may be cleaning up
        try:
            self._loop.call_soon_threadsafe(self._start, context=context)
            if job is not None and not spared:
                job.add_callback(cancel)
            self._gate.acquire(timeout=-1 if limit is None else limit)
        finally:
            if job is not None and not spared:
                spared = job.remove_callback(cancel)
            if not self._ended:
                cancel()
                self._gate.acquire()
        task, self._task = self._task, None
        assert task is not None
        try:
            if self._cut_short and spared:
                cause = None if task.cancelled() else task.exception()
                raise TimeoutError(f"the coroutine did not finish in {limit:g} s") from cause
            if task.cancelled() and job is not None and job.cancelled:
                raise CancelledError("the job was cancelled")
            return task.result()
        finally:
            del task

    def _start(self) -> None:
        self._task = self._loop.create_task(self._coro)
        self._task.add_done_callback(self._end)

    def _cancel(self) -> None:
        if self._ended:
            return
        if self._task is None:  # the caller was interrupted before it had sent `_start`
            self._coro.close()
            self._end()
        else:
            self._cut_short = self._task.cancel()

    def _end(self, _task: object = None) -> None:
        self._ended = True
        self._gate.release()
