"""`ThreadPool`: checks what it is given, tells functions from coroutines, and asks its workers."""

import inspect
import itertools
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar, overload

from .._config import limit
from .._runtime.process import this_process
from .workers import Workers

P = ParamSpec("P")
T = TypeVar("T")

_numbers = itertools.count()


# The base class is there for `isinstance`, which `loop.set_default_executor` insists on. None of
# its machinery is used.
class ThreadPool(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` whose workers each have an event loop as well as a thread.

    Functions run on the threads and coroutines on the loops, so a function that blocks never stalls
    a coroutine. Both start on need. With `max_queue`, submitting a function blocks while that many
    wait to start, unless the caller is one of this pool's jobs.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_queue: int | None = None,
    ) -> None:
        self._max_workers = _worker_count(max_workers)
        if initializer is not None:
            if not callable(initializer):
                raise TypeError("initializer must be a callable")
            if _is_async(initializer):
                raise TypeError("initializer must be a plain function: call shardpool.run in it")
            initializer = partial(initializer, *initargs)
        max_queue = limit("max_queue", max_queue)
        name = thread_name_prefix or f"ThreadPool-{next(_numbers)}"
        this_process()
        self._own_workers = Workers(self._max_workers, name, initializer, max_queue)

    @property
    def _workers(self) -> Workers:
        this_process()  # in a forked child, this makes the workers start afresh
        return self._own_workers

    def __del__(self) -> None:
        # Not `OnCollect`: a forked child, too, must end the workers that it started.
        if hasattr(self, "_own_workers"):
            self._own_workers.dismiss()

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `fn(*args, **kwargs)` on any worker: on its thread, or if `async` on its loop.

        Cancelling a coroutine's future cancels its task, even after it has started.
        """
        if _is_async(fn):
            return self._workers.add_coroutine(None, fn, args, kwargs)
        return self._workers.add_function(None, fn, args, kwargs)

    @overload
    def submit_to(
        self,
        key: Hashable,
        fn: Callable[P, Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]: ...
    @overload
    def submit_to(
        self, key: Hashable, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    def submit_to(
        self, key: Hashable, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """Like `submit`, on the one worker that serves `key` and every key equal to it.

        That worker's functions start in the order given, and so do its coroutines.
        """
        index = hash(key) % self._max_workers
        if _is_async(fn):
            return self._workers.add_coroutine(index, fn, args, kwargs)
        return self._workers.add_function(index, fn, args, kwargs)

    @overload
    def broadcast(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...
    @overload
    def broadcast(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...
    def broadcast(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Future[Any]]:
        """Run `fn` once on each of the `max_workers` workers, and return a future for each."""
        return list(self._workers.broadcast(fn, args, kwargs, _is_async(fn)))

    @overload
    def map(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    @overload
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """As `Executor.map`, with Python 3.14's `buffersize` on every version."""
        buffersize = limit("buffersize", buffersize)
        deadline = None if timeout is None else time.monotonic() + timeout
        unsent = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
        return _results(deque(itertools.islice(unsent, buffersize)), unsent, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and end the workers and their loops once the rest are done.

        `cancel_futures` cancels the jobs that have not started. `wait` blocks until all has ended.
        """
        self._workers.close()
        if cancel_futures:
            self._workers.cancel_unstarted()
        if wait:
            self._workers.join()


def _results(
    sent: deque[Future[T]], unsent: Iterator[Future[T]], deadline: float | None
) -> Iterator[T]:
    try:
        while sent:
            sent.extend(itertools.islice(unsent, 1))
            sent[0].exception(None if deadline is None else deadline - time.monotonic())
            yield sent.popleft().result()
    finally:
        while sent:
            sent.popleft().cancel()


def _is_async(fn: object) -> bool:
    # The common kinds come first: `inspect` takes longer than the rest of a submit.
    if type(fn) is FunctionType:
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    if type(fn) is BuiltinFunctionType:
        return False
    if type(fn) is MethodType:
        return _is_async(fn.__func__)
    if isinstance(fn, partial):
        return _is_async(fn.func)
    return callable(fn) and (
        inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    )


def _worker_count(max_workers: float | None) -> int:
    if max_workers is None:
        cpus: int | None = getattr(os, "process_cpu_count", os.cpu_count)()
        return min(32, (cpus or 1) + 4)
    try:
        if not max_workers > 0:
            raise ValueError("max_workers must be greater than 0")
    except TypeError:
        raise TypeError(f"max_workers must be a number, not {type(max_workers).__name__}") from None
    # `ThreadPoolExecutor` takes a float, such as `os.cpu_count() / 2`, and in effect rounds it up.
    return math.ceil(min(max_workers, sys.maxsize))
