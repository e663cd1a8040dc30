"""Jobs that end together."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar, Unpack, overload

from .._runtime.cancellation import Cancellation, current
from .._runtime.locked import locked
from .._runtime.loops.thread import post
from .future import Wait, caller
from .mapping import MapOptions, Reader, Results
from .scheduler import Dropped, Scheduler, Submit
from .scope import Job, Scope, is_cancellation

P = ParamSpec("P")
T = TypeVar("T")
Async: TypeAlias = Callable[P, Coroutine[Any, Any, T]]

_innermost: ContextVar["_GroupScope | None"] = ContextVar("shardpool_group", default=None)


class _GroupScope(Scope):
    def __init__(self, scheduler: Scheduler) -> None:
        self._lock, self.mark = scheduler.lock, scheduler.workers.mark
        self.closed = False  # under the lock
        self.errors: list[BaseException] = []  # anyone appends
        self.opener = (threading.get_ident(), current())
        self.outer, self.parent = _innermost.get(), enclosing()
        super().__init__(self.parent)

    def check_open(self) -> None:
        if self.closed or not self.mark[0]:
            raise RuntimeError("this group has ended: submit to it inside its `with` block")

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, Dropped):
            self.errors.append(error)
        if not self.cancelled:
            self.cancel()

    def unfinished(self, wait: Wait, note: Callable[..., None]) -> Iterator[Job]:
        """Give a job that will ring `wait`, until all have ended. Then it is closed."""
        while self.mark[0] and (jobs := self._close_if_empty()):
            note(*jobs)
            for job in reversed(jobs):  # the last is likely to end last, which spares wake-ups
                if not job.ended:
                    job.watchers.append(wait)
                    while not job.ended:
                        yield job

    @locked
    def _close_if_empty(self) -> list[Job]:
        self.sweep()
        self.closed = not self.jobs
        return list(self.jobs)


def enclosing() -> Cancellation | None:
    """What a new group or map is cancelled with: the block that it is in, or else the job."""
    group, job = _innermost.get(), current()
    is_inside = group is not None and group.opener == (threading.get_ident(), job)
    return group if is_inside and not group.closed else job  # type: ignore[union-attr]


class Group:
    """Jobs that end together: see `ThreadPool.group`. Any thread or job may call its methods."""

    def __init__(
        self, pool: object, scheduler: Scheduler, wrapper: Submit | None, timeout: float | None
    ) -> None:
        self._pool, self._scheduler, self._wrapper = pool, scheduler, wrapper
        self._timeout = timeout
        self._scope: _GroupScope | None = None  # set on entry
        self._asked = self._expired = False  # each is only ever set, before the scope is cancelled
        self._timer: Any = None
        self._body: asyncio.Task[Any] | None = None  # while an `async with` block runs

    @overload
    def submit(self, fn: Async[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """As `ThreadPool.submit`. In a group that has been cancelled, the job never starts."""
        scheduler, scope = self._scheduler, self._scope or self._entered()
        if self._wrapper is None:
            return scheduler.add(scheduler.future(fn, args, kwargs), scope)
        return scheduler.submit_in(scope, self._wrapper, fn, args, kwargs)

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
        """As `ThreadPool.map`. The results can be taken inside the block, or after it."""
        scope, options = self._entered(), (timeout, buffersize, ordered)
        reader = Reader(self._scheduler, self._wrapper, scope, scope, fn, iterables, *options)
        return Results(reader, self._pool)

    def cancel(self) -> None:
        """Cancel its jobs. That is no error: the block ends quietly, once they have."""
        scope = self._entered()
        self._asked = self._asked or not scope.cancelled
        scope.cancel()

    def _expire(self) -> None:
        if not ((scope := self._entered()).cancelled or scope.closed):
            self._expired = True
            scope.cancel()

    def _entered(self) -> _GroupScope:
        if self._scope is None:
            raise RuntimeError("a group must be entered first: `with pool.group() as group:`")
        return self._scope

    # What `with` and `async with` share.

    def _enter(self) -> _GroupScope:
        if self._scope is not None:
            raise RuntimeError("a group can be entered only once: call group() again")
        self._scope = scope = _GroupScope(self._scheduler)
        _innermost.set(scope)
        if self._timeout == 0:
            self._expire()
        return scope

    def _leave_body(self, error: BaseException | None) -> BaseException | None:
        """Return what must pass through as it is, such as Ctrl-C."""
        scope = self._entered()
        _innermost.set(scope.outer)
        job = scope.opener[1]
        if error is None:
            return None
        if isinstance(error, Exception):
            if not (scope.cancelled and is_cancellation(error, bool(job and job.interrupted))):
                scope.fail(error)
            return None
        scope.cancel()
        return error

    def _conclude(self, cancelled: type[BaseException]) -> bool:
        scope = self._entered()
        errors, scope.errors = list({id(each): each for each in scope.errors}.values()), []
        if errors:
            raise BaseExceptionGroup("a group's jobs failed", errors) from None
        if scope.parent is not None and scope.parent.cancelled:
            raise cancelled
        if self._expired:
            raise TimeoutError(f"the group did not finish in {self._timeout:g} s") from None
        if scope.cancelled and not self._asked:
            raise CancelledError("the pool was shut down")
        return True

    # On a thread.

    def __enter__(self) -> Self:
        if caller.thread is None and self._scheduler.is_inside():
            raise RuntimeError("this would block a loop that the jobs need: use `async with`")
        self._enter()
        if self._timeout:
            timer = threading.Timer(self._timeout, self._expire)
            timer.name, timer.daemon = f"{self._scheduler.settings.name}_deadline", True
            try:
                timer.start()
            except BaseException:
                self._entered().closed = True
                raise
            self._timer = timer
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        scope = self._entered()
        try:
            interruption = self._leave_body(error)
            try:
                self._join(scope)
            except BaseException as raised:  # Ctrl-C. A second one stops the wait
                interruption = raised
                scope.cancel()
                self._join(scope)
        finally:
            scope.detach()
            if self._timer is not None:
                self._timer.cancel()
                self._timer.join()
        if interruption is not None:
            raise interruption
        return self._conclude(CancelledError)

    def _join(self, scope: _GroupScope) -> None:
        for job in scope.unfinished(wait := Wait(), wait.add):
            wait.done = lambda job=job: job.ended  # type: ignore[misc]
            try:
                self._scheduler.wait(wait, None)
            finally:
                del wait.done

    # On a loop. The block is cancelled with the jobs, as in `asyncio.TaskGroup`.

    async def __aenter__(self) -> Self:
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("`async with` a group needs a task")
        scope, loop = self._enter(), task.get_loop()
        self._body, self._cancels, self._own_cancels = task, task.cancelling(), 0
        scope.add_callback(_OnLoop(loop, self._cancel_body).ring)
        if self._timeout:
            self._timer = loop.call_later(self._timeout, self._expire)
        return self

    def _cancel_body(self) -> None:
        if self._body is not None:
            self._own_cancels = self._body.cancel()

    async def __aexit__(self, _kind: object, error: BaseException | None, _tb: object) -> bool:
        scope, task, self._body = self._entered(), self._body, None
        assert task is not None
        if self._own_cancels:
            task.uncancel()
        is_own = scope.cancelled and task.cancelling() <= self._cancels
        if is_own and isinstance(error, asyncio.CancelledError):
            error = None
        interruption, woken = self._leave_body(error), asyncio.Event()
        try:
            for _ in scope.unfinished(_OnLoop(task.get_loop(), woken.set), self._scheduler.awaits):
                try:
                    await woken.wait()
                    woken.clear()
                except asyncio.CancelledError as raised:
                    interruption = interruption or raised
                    scope.cancel()
        finally:
            scope.detach()
            if self._timer is not None:
                self._timer.cancel()
        if isinstance(interruption, asyncio.CancelledError) and scope.errors:
            task.uncancel()  # the errors go first, and the task's next await is cancelled
            task.cancel()
        elif interruption is not None:
            raise interruption
        return self._conclude(asyncio.CancelledError)


class _OnLoop(Wait):
    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
        super().__init__()
        self._loop, self._callback = loop, callback

    def put(self, *_: Any, **__: Any) -> None:
        post(self._loop, self._callback)
