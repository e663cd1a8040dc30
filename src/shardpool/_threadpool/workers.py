"""A thread pool's workers, and the functions that wait for them.

Every job that is accepted settles. A function never waits while a worker that may run it is free
or could be started. Nothing here refers to the `ThreadPool`, so that it can be collected.

A busy worker takes its next function without the lock. Idle workers are woken one at a time, each
waking the next if work is left, so a burst of small functions costs few wake-ups. Steps under the
lock are ordered so that a signal between two of them costs at most a needless wake-up.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.thread import BrokenThreadPool
from contextvars import Context
from itertools import filterfalse
from queue import SimpleQueue
from types import CoroutineType
from typing import Any

from .._runtime.locked import locked
from .._runtime.loop_thread import LoopThread
from .._runtime.loops import current_loop_thread, new_loop_thread, private_loop
from .._runtime.lost_threads import safe_to_lose
from .._runtime.process import keep_forever
from . import registry
from .future import JobFuture, log, log_escaped
from .loop_queue import LoopQueue
from .round_robin import RoundRobin

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Job = tuple[int, JobFuture, Function, Args, Kwargs]  # the number is its place in line


class _Worker:
    def __init__(self, index: int, name: str, work: Callable[["_Worker"], None]) -> None:
        self.index = index
        self.thread = threading.Thread(target=work, args=(self,), name=name, daemon=False)
        self.loop_thread = new_loop_thread(f"{name}-loop")
        self.loop_queue = LoopQueue(self.loop_thread)
        self.inbox: deque[_Job] = deque()  # functions for it alone; used like the shared queue
        self.waker: SimpleQueue[None] = SimpleQueue()  # it sleeps on this; anyone may ring


class Workers:
    def __init__(
        self, size: int, name: str, initializer: Callable[[], object] | None, max_queue: int | None
    ) -> None:
        self._size = size
        self._name = name
        self._initializer = initializer
        self._max_queue = max_queue
        # Each of these is only ever set, and a submit reads them under the lock.
        self._closed = False
        self._broken_by: BaseException | None = None
        self._start_empty()
        registry.register(self)

    def _start_empty(self) -> None:
        # Re-entrant, because a finalizer may submit. It guards every write below, except pops from
        # the queue, which anyone may make. Only workers, which get no signals, use a plain `with`.
        self._lock = threading.RLock()
        self._queue: deque[_Job] = deque()
        self._tickets = 0
        self._workers: dict[int, _Worker] = {}  # only grows
        self._loop_threads: set[LoopThread] = set()  # theirs
        self._starting: set[_Worker] = set()  # yet to look for their first function
        self._idle: dict[_Worker, None] = {}  # the last to fall asleep comes last
        self._called: _Worker | None = None  # woken for the queue, and yet to look at it
        self._round_robin = RoundRobin(self._size)
        self._backlog: set[Future[Any]] = set()  # with `max_queue`: functions yet to start
        self._room = threading.Condition(self._lock)

    # Accepting jobs. `index` names a worker, and None means any.

    @locked
    def add_function(
        self, index: int | None, fn: Function, args: Args, kwargs: Kwargs
    ) -> JobFuture:
        future = JobFuture()
        if self._max_queue is not None:
            self._wait_for_room(self._max_queue)
        self._check_open()
        self._enqueue(index, future, fn, args, kwargs)
        return future

    @locked
    def add_coroutine(
        self, index: int | None, fn: Function, args: Args, kwargs: Kwargs
    ) -> JobFuture:
        self._check_open()
        loop_queue = (
            self._round_robin.next(self._loop_queue) if index is None else self._loop_queue(index)
        )
        return loop_queue.add(fn, args, kwargs)

    @locked
    def broadcast(
        self, fn: Function, args: Args, kwargs: Kwargs, is_async: bool
    ) -> list[JobFuture]:
        if self._max_queue is not None and not is_async:
            self._wait_for_room(self._max_queue)
        self._check_open()
        # Start everything first, so that a failure to start leaves no job behind.
        workers = [self._worker(index) for index in range(self._size)]
        if is_async:
            for worker in workers:
                worker.loop_thread.start()
            return [worker.loop_queue.add(fn, args, kwargs) for worker in workers]
        futures = [JobFuture() for _ in workers]
        for index, future in enumerate(futures):
            self._enqueue(index, future, fn, args, kwargs)
        return futures

    def _check_open(self) -> None:
        if self._broken_by is not None:
            raise self._broken_error()
        if registry.exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _enqueue(
        self, index: int | None, future: JobFuture, fn: Function, args: Args, kwargs: Kwargs
    ) -> None:
        # A worker is found first, because that can fail. It cannot look until we unlock.
        if index is None:
            line = self._queue
            self._staff(len(line) + 1)
        else:
            worker = self._worker(index)
            line = worker.inbox
            if worker in self._idle:
                worker.waker.put(None)
                self._idle.pop(worker, None)
        self._tickets += 1
        line.append((self._tickets, future, fn, args, kwargs))
        if self._max_queue is not None:
            self._backlog.add(future)
            future.on_cancel = self._leave_backlog

    def _loop_queue(self, index: int) -> LoopQueue:
        return self._worker(index).loop_queue

    # Back-pressure.

    def _wait_for_room(self, max_queue: int) -> None:
        try:
            while len(self._backlog) >= max_queue and not self._closed and not self._is_inside():
                self._room.wait()
        except BaseException:
            self._room.notify()  # the room may have been meant for us
            raise

    @locked
    def _leave_backlog(self, future: JobFuture) -> None:
        self._backlog.discard(future)
        self._room.notify()

    def _is_inside(self) -> bool:
        """Whether the caller is one of our workers, or on one's loop."""
        return current_loop_thread() in self._loop_threads

    # Finding workers, under the lock.

    def _staff(self, queued: int) -> None:
        """See that a worker is on its way to the queue, and start one if there are too few."""
        if self._called is None and self._idle:
            worker = next(reversed(self._idle))
            worker.waker.put(None)
            self._called = worker
            self._idle.pop(worker, None)
        if len(self._workers) < self._size:
            free = len(self._idle) + len(self._starting) + (self._called is not None)
            if queued > free:
                self._worker(next(filterfalse(self._workers.__contains__, range(self._size))))

    def _worker(self, index: int) -> _Worker:
        if index not in self._workers:
            worker = _Worker(index, f"{self._name}_{index}", self._work)
            Context().run(worker.thread.start)
            self._loop_threads.add(worker.loop_thread)
            # If a signal or a finalizer keeps it from being listed, its thread ends at once.
            if self._workers.setdefault(index, worker) is worker:
                self._starting.add(worker)
        return self._workers[index]

    @locked
    def _employs(self, worker: _Worker) -> bool:
        return self._workers.get(worker.index) is worker

    # A worker's life.

    @safe_to_lose()
    def _work(self, worker: _Worker) -> None:
        if not self._employs(worker):
            return
        with private_loop(worker.loop_thread):
            self._initialize(worker)
            while job := self._wait_for_job(worker):
                while job:
                    self._run(worker, job)
                    del job
                    job = self._take(worker)
            if self._employs(worker):  # else a job forked, and this is the child
                worker.loop_queue.finish()

    def _initialize(self, worker: _Worker) -> None:
        try:
            if self._initializer is not None:
                self._initializer()
        except BaseException as error:
            self._break(error)
        else:
            with self._lock:
                worker.loop_queue.open()

    def _wait_for_job(self, worker: _Worker) -> _Job | None:
        """Return the worker's next function, or None when it is to end."""
        while True:
            with self._lock:
                if self._workers.get(worker.index) is not worker:
                    return None
                self._starting.discard(worker)
                if self._called is worker:
                    self._called = None
                self._idle[worker] = None  # before looking, in case a finalizer submits just after
                job = self._take(worker)
                if job or self._closed:
                    self._leave_idle(worker)
                    return job
            worker.waker.get()

    def _leave_idle(self, worker: _Worker) -> None:
        self._idle.pop(worker, None)
        if self._called is worker:
            self._called = None
        if queued := len(self._queue):
            try:
                self._staff(queued)
            except RuntimeError:  # no thread to be had, so the present ones must do
                pass

    def _take(self, worker: _Worker) -> _Job | None:
        """Pop the oldest function that this worker may run."""
        inbox, queue = worker.inbox, self._queue
        while inbox or queue:
            try:
                if inbox and not (queue and queue[0][0] < inbox[0][0]):
                    return inbox.popleft()
                return queue.popleft()
            except IndexError:  # someone else was quicker
                pass
        return None

    def _run(self, worker: _Worker, job: _Job) -> None:
        _, future, fn, args, kwargs = job
        try:
            if self._max_queue is not None:
                self._leave_backlog(future)
            if not future.set_running_or_notify_cancel():
                return
            try:
                result = fn(*args, **kwargs)
                if type(result) is CoroutineType:
                    worker.loop_queue.adopt(future, result)
                    return
            except BaseException as error:
                future.set_exception(error)
                # The error's traceback keeps this frame.
                del job, future, fn, args, kwargs
            else:
                future.set_result(result)
        except BaseException as escaped:
            log_escaped(escaped)

    # Ending.

    def dismiss(self) -> None:
        """Have the workers end once the work is done. It takes no lock, so a finalizer may call."""
        self._closed = True
        for worker in self._workers.copy().values():
            worker.waker.put(None)

    @locked
    def close(self) -> None:
        self.dismiss()
        self._room.notify_all()

    def cancel_unstarted(self) -> None:
        for future in self._withdraw():
            future.cancel_and_notify()

    def join(self) -> None:
        if self._is_inside():
            raise RuntimeError(
                "a job cannot wait for its own thread pool: use shutdown(wait=False)"
            )
        joined = 0
        # A worker may start another while functions are left.
        while len(workers := self._workers.copy()) > joined:
            for worker in workers.values():
                worker.thread.join()
            joined = len(workers)

    def _withdraw(self) -> Iterator[JobFuture]:
        """Take back the jobs that have not started, one at a time. Call it after `close`."""
        for worker in self._workers.copy().values():
            while job := self._take(worker):
                yield job[1]
            yield from worker.loop_queue.withdraw()

    def _break(self, error: BaseException) -> None:
        log.error("%s is broken: its initializer raised %s", self._name, type(error).__name__)
        with self._lock:
            self._broken_by = error
            self.close()
        for future in self._withdraw():
            try:
                future.fail_unstarted(self._broken_error())
            except BaseException as escaped:
                log_escaped(escaped)

    def _broken_error(self) -> BrokenThreadPool:
        error = BrokenThreadPool(
            f"{self._name} is not usable: its initializer raised {type(self._broken_by).__name__}"
        )
        error.__cause__ = self._broken_by
        return error

    def forget_inherited(self) -> None:
        """In a forked child: leave the parent's workers and jobs untouched, and start afresh."""
        keep_forever(vars(self).copy())
        for worker in self._workers.values():
            keep_forever(worker.inbox)
            worker.inbox = deque()  # it may be the thread that forked
            worker.loop_queue.disown()
        self._start_empty()
