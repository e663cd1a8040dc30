"""`ThreadPool`: checks what it is given, and asks its scheduler."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from .._config import Duration, limit, time_limit
from .._copying import NeverCopied
from .._ops.diagnosis import Finding
from .._runtime.fork import PerProcess
from .group import Async, Group, P, T, enclosing
from .mapping import MapOptions, Reader, Results
from .metrics import ThreadPoolMetrics, diagnose
from .scheduler import Scheduler, Submit, is_async
from .settings import Settings
from .waker import deadline_in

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
            if is_async(initializer):
                raise TypeError("initializer must be a plain function: call shardpool.run in it")
            initializer = partial(initializer, *initargs)
        if copy_context not in (True, False):
            raise TypeError(f"copy_context must be True or False, not {copy_context!r}")
        self._settings = Settings(
            size=self._max_workers,
            name=thread_name_prefix or f"ThreadPool-{next(_numbers)}",
            initializer=initializer,
            max_queue=limit("max_queue", max_queue),
            max_tasks=limit("max_tasks", max_tasks),
            copy_context=copy_context,
        )
        # Bound, it is quicker to call.
        self._scheduler = PerProcess(partial(Scheduler, self._settings)).__call__

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not `OnCollect`: a forked child, too, must end the workers that it started.
        if hasattr(self, "_scheduler") and not is_finalizing():
            self._scheduler().dismiss()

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
        return self._scheduler().metrics()

    def diagnose(self) -> list[Finding]:
        """The jobs that seem stuck, the oldest first, each with where it is."""
        return diagnose(self._scheduler().waits, self.metrics())

    @overload
    def submit(self, fn: Async[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `fn(*args, **kwargs)` on any worker: on its thread, or if `async` on its loop.

        Cancelling a coroutine's future cancels its task, even after it has started.
        """
        scheduler = self._scheduler()
        return scheduler.add(scheduler.future(fn, args, kwargs))

    @overload
    def submit_within(
        self, timeout: Duration | None, fn: Async[P, T], /, *args: P.args, **kwargs: P.kwargs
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
        deadline = deadline_in(time_limit("timeout", timeout, zero=True))
        scheduler = self._scheduler()
        return scheduler.add(scheduler.future(fn, args, kwargs), None, None, deadline)

    @overload
    def submit_to(
        self, key: Hashable, fn: Async[P, T], /, *args: P.args, **kwargs: P.kwargs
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
        scheduler = self._scheduler()
        future = scheduler.future(fn, args, kwargs)
        future.key = hash(key)
        return scheduler.add(future, None, future.key % self._max_workers)

    @overload
    def broadcast(
        self, fn: Async[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...
    @overload
    def broadcast(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...
    def broadcast(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Future[Any]]:
        """Run `fn` once on each of the `max_workers` workers, and return a future for each."""
        scheduler = self._scheduler()
        futures = [scheduler.future(fn, args, kwargs) for _ in range(self._max_workers)]
        scheduler.broadcast(futures)
        return list(futures)

    @overload
    def map(
        self,
        fn: Async[..., T],
        *iterables: Iterable[Any],
        **options: Unpack[MapOptions],
    ) -> Iterator[T]: ...
    @overload
    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Unpack[MapOptions]
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[Any]:
        """As `Executor.map`, with Python 3.14's `buffersize` on every version.

        With `ordered=False`, each result comes when it is ready. `chunksize` has no effect, and
        none is needed: a free worker takes the next item.
        """
        options = fn, iterables, timeout, buffersize, ordered
        return Results(
            Reader(self._scheduler(), self._wrapper(), enclosing(), None, *options), self
        )

    def group(self, timeout: Duration | None = None) -> Group:
        """Jobs that end together, for `with` or `async with`. The block ends when they all have.

        The first error, the `timeout`, Ctrl-C or `cancel()` cancels the rest. Errors come as an
        `ExceptionGroup`, and the timeout as `TimeoutError`.
        """
        timeout = time_limit("timeout", timeout, zero=True)
        return Group(self, self._scheduler(), self._wrapper(), timeout)

    def _wrapper(self) -> Submit | None:
        """Whoever replaces `submit`, to wrap each job, expects to see those of maps and groups."""
        return None if getattr(self.submit, "__func__", None) is _SUBMIT else self.submit

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and end the workers and their loops once the rest are done.

        `cancel_futures` cancels the jobs that have not started. `wait` blocks until all has ended.
        """
        scheduler = self._scheduler()
        scheduler.close()
        if cancel_futures:
            scheduler.withdraw_all()
        if wait:
            scheduler.join()

    def __exit__(self, _kind: object, error: object, _traceback: object) -> Literal[False]:
        """Ctrl-C, in the block or in this wait, drops the jobs that have not started."""
        try:
            if isinstance(error, KeyboardInterrupt):
                ThreadPool.shutdown(self, wait=False, cancel_futures=True)
            self.shutdown(wait=True)
        except KeyboardInterrupt:
            ThreadPool.shutdown(self, wait=False, cancel_futures=True)
            raise
        return False


_SUBMIT = ThreadPool.submit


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
