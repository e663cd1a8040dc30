"""`ThreadPool`: checks what it is given, tells functions from coroutines, and asks its workers."""

import inspect
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from inspect import CO_COROUTINE
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from .._config import Duration, limit, seconds
from .._copying import NeverCopied
from .._runtime.process import PerProcess
from .future import JobFuture
from .mapping import BatchedMap, results_of_futures
from .metrics import ThreadPoolMetrics
from .settings import Settings
from .waker import deadline_in
from .workers import Workers

P = ParamSpec("P")
T = TypeVar("T")

_numbers = itertools.count()

if TYPE_CHECKING:
    _overridable = property
else:

    class _overridable:
        """A property that gives way to an attribute, since subclasses use these names too."""

        def __init__(self, read):
            self._read, self.__doc__ = read, read.__doc__

        def __get__(self, pool, owner=None):
            return self if pool is None else self._read(pool)


# The base class is there for `isinstance`, which `loop.set_default_executor` insists on. None of
# its machinery is used.
class ThreadPool(NeverCopied, ThreadPoolExecutor):
    """A `ThreadPoolExecutor` whose workers each have an event loop as well as a thread.

    Functions run on the threads and coroutines on the loops, so a function that blocks never stalls
    a coroutine. Both start on need. A function may wait for what it has submitted, on any size
    of pool.

    Args:
        max_queue: A submit blocks while this many jobs wait to start, unless the caller is one of
            this pool's jobs or is on a running event loop. Coroutines count only with `max_tasks`.
        max_tasks: The most coroutines that run at once, over all the loops.
        copy_context: Run each function in a copy of its submitter's context variables, as each
            coroutine always is.
    """

    _runs_loops = True  # so a loop of ours does not wait for it, as its default executor, to end

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_queue: int | None = None,
        max_tasks: int | None = None,
        copy_context: bool = False,
    ) -> None:
        self._max_workers = _worker_count(max_workers)
        if initializer is not None:
            if not callable(initializer):
                raise TypeError("initializer must be a callable")
            if _is_async(initializer):
                raise TypeError("initializer must be a plain function: call shardpool.run in it")
            initializer = partial(initializer, *initargs)
        if copy_context not in (True, False):
            raise TypeError(f"copy_context must be True or False, not {copy_context!r}")
        self._copy_context = copy_context
        self._settings = Settings(
            size=self._max_workers,
            name=thread_name_prefix or f"ThreadPool-{next(_numbers)}",
            initializer=initializer,
            max_queue=limit("max_queue", max_queue),
            max_tasks=limit("max_tasks", max_tasks),
        )
        self._workers = PerProcess(
            partial(Workers, self._settings)
        ).__call__  # bound, it is quicker

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not `OnCollect`: a forked child, too, must end the workers that it started.
        if hasattr(self, "_workers") and not is_finalizing():
            self._workers().dismiss()

    @_overridable
    def name(self) -> str:
        """What the names of its threads start with, and what the exporters call it."""
        return self._settings.name

    @_overridable
    def closed(self) -> bool:
        """Whether it has been shut down, or broken by its initializer."""
        return self._settings.closed

    @property
    def _broken(self) -> bool:  # type: ignore[override]  # CPython's tests of executors read it
        return self._settings.broken_by is not None

    def metrics(self) -> ThreadPoolMetrics:
        """Its figures in this process."""
        return self._workers().metrics()

    def _future(self, workers: Workers, fn: object, args: object, kwargs: object) -> JobFuture:
        future = JobFuture(workers, fn, args, kwargs)
        if _is_async(fn):
            future.is_coroutine = True
        elif self._copy_context:
            future.context = copy_context()
        return future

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
        workers = self._workers()
        is_plain = type(fn) is FunctionType and not fn.__code__.co_flags & CO_COROUTINE
        if is_plain and not self._copy_context:
            future = JobFuture(workers, fn, args, kwargs)  # the commonest case, in two calls fewer
        else:
            future = self._future(workers, fn, args, kwargs)
        workers.add(future, None, None)
        return future

    @overload
    def submit_within(
        self,
        timeout: Duration | None,
        fn: Callable[P, Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]: ...
    @overload
    def submit_within(
        self, timeout: Duration | None, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    def submit_within(
        self, timeout: Duration | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """Like `submit`, but raise `queue.Full` if `max_queue` leaves no room within `timeout`.

        On a running event loop it does not wait: a full queue raises at once.
        """
        deadline = deadline_in(seconds("timeout", timeout, zero=True))
        workers = self._workers()
        workers.add(future := self._future(workers, fn, args, kwargs), None, deadline)
        return future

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
        workers = self._workers()
        future = self._future(workers, fn, args, kwargs)
        future.key = hash(key)
        workers.add(future, future.key % self._max_workers, None)
        return future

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
        workers = self._workers()
        futures = [self._future(workers, fn, args, kwargs) for _ in range(self._max_workers)]
        workers.broadcast(futures)
        return list(futures)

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
        """As `Executor.map`, with Python 3.14's `buffersize` on every version.

        `chunksize` has no effect, and none is needed: a free worker takes any item not yet started.
        """
        buffersize = limit("buffersize", buffersize)
        deadline = deadline_in(timeout)
        context = copy_context() if self._copy_context else None
        overridden = getattr(self.submit, "__func__", None) is not _SUBMIT
        if _is_async(fn) or self._settings.max_queue or overridden:
            submit: Callable[..., Future[Any]] = self.submit
            if context is not None:
                submit = partial(context.run, submit)
            unsent = (submit(fn, *args) for args in zip(*iterables, strict=False))
            return results_of_futures(deque(itertools.islice(unsent, buffersize)), unsent, deadline)
        mapping = BatchedMap(self._workers(), fn, iterables, context, buffersize)
        return mapping.results(deadline, self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and end the workers and their loops once the rest are done.

        `cancel_futures` cancels the jobs that have not started. `wait` blocks until all has ended.
        """
        workers = self._workers()
        workers.close()
        if cancel_futures:
            workers.withdraw_all()
        if wait:
            workers.join()


_SUBMIT = ThreadPool.submit  # whoever replaces it, to wrap each job, expects to see a map's too


def _is_async(fn: object) -> bool:
    # The common kinds come first: `inspect` takes longer than the rest of a submit.
    if type(fn) is FunctionType:
        return fn.__code__.co_flags & CO_COROUTINE != 0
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
