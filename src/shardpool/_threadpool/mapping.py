"""What `map` returns: it reads items into batches, and takes their results."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import islice
from math import inf
from typing import Any, Self, TypedDict

from .._config import limit
from .._runtime.cancellation import Cancellation
from .batch import Batch, Map
from .future import JobFuture
from .scheduler import Scheduler, Submit, is_async
from .scope import Scope
from .tracers import UNPATCHED, apply, traced
from .waker import deadline_in, time_left

_FIRST_BATCH, _LARGEST_BATCH = 32, 65_536
# After so many results in a row, the taker pauses rather than be woken for each of the next.
_GULP, _PAUSE = 64, 0.0002


class MapOptions(TypedDict, total=False):
    timeout: float | None
    chunksize: int
    buffersize: int | None
    ordered: bool


class Reader:
    """One thread at a time uses it."""

    def __init__(
        self,
        scheduler: Scheduler,
        wrapper: Submit | None,
        parent: Cancellation | None,
        group: Scope | None,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        timeout: float | None,
        buffersize: int | None,
        ordered: bool,
    ) -> None:
        if ordered not in (True, False):
            raise TypeError(f"ordered must be True or False, not {ordered!r}")
        settings, self._ahead = scheduler.settings, limit("buffersize", buffersize)
        self._scheduler, self._fn, self._ordered = scheduler, fn, ordered
        self._context = copy_context() if settings.copy_context else None
        sizes = [_size_of(each) for each in iterables]
        self._size: int | None = None if None in sizes else min(sizes, default=0)  # type: ignore
        self._submit: Callable[..., Future[Any]] | None = None  # if each item needs a future
        by_submit = wrapper or settings.max_queue or is_async(fn)
        is_traced = not by_submit and ThreadPoolExecutor.submit is not UNPATCHED
        self._star = bool(by_submit) or is_traced or len(iterables) != 1
        self._unread = zip(*iterables, strict=False) if self._star else iter(iterables[0])
        if is_traced:
            trace = partial(traced, settings.size, settings.name, fn)
            self._fn, self._unread = apply, (trace(args, {}) for args in self._unread)
        self._job = job = Map(scheduler, fn, parent, group)
        job.deadline = deadline_in(timeout)
        if by_submit:
            submit = partial(scheduler.submit_in, job, wrapper, fn)
            self._submit = submit if self._context is None else partial(self._context.run, submit)
        self._batches: deque[Batch] = deque()  # those with outcomes to take
        self._read = 0
        self._cut_short: type[Exception] | None = None  # to raise in place of the unread items
        # Futures that were taken out of order, and those of them that are done. Anyone appends.
        self._pending, self._done = 0, deque[Future[Any]]()
        self._read_until(self._ahead or inf)

    @property
    def is_read(self) -> bool:
        return self._job.is_read

    def count_left(self) -> int | None:
        return None if self._size is None else max(0, self._size - self._read) + self._in_hand()

    def _in_hand(self) -> int:
        return self._pending + sum(batch.size - batch.taken for batch in self._batches)

    # Reading.

    def _read_until(self, total: float) -> None:
        job, batches = self._job, self._batches
        while self._read < total and not job.is_read:
            if not batches or batches[-1].size == batches[-1].capacity:
                wanted = max(_FIRST_BATCH, self._ahead or (self._size or 2 * self._read) + 1)
                options = min(wanted, _LARGEST_BATCH), self._star, self._ordered, self._context
                batches.append(Batch(job, self._fn, *options))
            batch, before = batches[-1], batches[-1].size
            try:
                more = self._read_into(batch, int(min(total - self._read, _LARGEST_BATCH)))
            finally:
                self._read += batch.size - before
            if not more:
                job.is_read, self._size = True, self._read

    def _read_into(self, batch: Batch, count: int) -> bool:
        """Return False if no more items are to be read."""
        job = self._job
        if self._submit is None and not job.cancelled:
            more = batch.fill(self._unread, count)
            if batch.size > batch.released:
                self._scheduler.add_items(job, batch)
            if job.cancelled:
                job.withdraw()
            return more
        for args in islice(self._unread, 1):
            if self._submit is None or job.cancelled:
                self._cut_short = CancelledError
                break
            try:
                future = self._submit(args, {})
            except TimeoutError:  # in the wait for room
                self._cut_short = TimeoutError
                break
            batch.fill(iter([None]), 1)  # a place among the results, which no worker sees
            batch.release()
            return bool(batch.drop(future))
        return False

    # Taking.

    def results(self, _pool: object) -> Iterator[Any]:
        """`_pool` is only held, for the unread items: a pool that is collected accepts no more."""
        batches, ahead, deadline = self._batches, self._ahead, self._job.deadline
        step = ahead and (max(1, ahead // 16) if self._size else 1)  # results between readings
        try:
            while True:
                if ahead:
                    self._read_until(self._read - self._in_hand() + ahead + 1)
                for spent in [each for each in self._heads() if each.taken == each.capacity]:
                    batches.remove(spent)
                if self._done:
                    self._pending -= 1
                    self._job.wait.discard(self._done[0])  # type: ignore[arg-type]
                    yield self._done.popleft().result()
                elif (batch := next(filter(Batch.done, self._heads()), None)) is None:
                    if not self._wait():
                        return
                elif (future := batch.take_future()) is None:
                    before = batch.taken
                    yield from islice(batch, step) if step else batch
                    if before + _GULP < batch.taken < batch.size and not batch.done():
                        time.sleep(_PAUSE)
                elif self._ordered:
                    yield future.result(time_left(deadline))
                else:
                    self._watch(future)
        finally:
            future = None  # an error's traceback keeps this frame
            self.close()

    def _heads(self) -> Iterable[Batch]:
        return islice(self._batches, 1 if self._ordered else None)

    def _watch(self, future: Future[Any]) -> None:
        done, wait = self._done, self._job.wait
        self._pending += 1
        if isinstance(future, JobFuture):
            wait.add(future)
        future.add_done_callback(done.append)
        future.add_done_callback(wait.ring)

    def _wait(self) -> bool:
        """Wait for an outcome, or return False if none is to come."""
        heads, done, wait = list(self._heads()), self._done, self._job.wait
        if not self._pending and all(batch.taken == batch.size for batch in heads):
            if self._cut_short is not None:
                raise self._cut_short
            return False
        for batch in heads:
            batch.watch_next()
        wait.done = lambda: done or any(map(Batch.done, heads))
        wait.add(self._job)
        try:
            self._scheduler.wait(wait, self._job.deadline)
            if not wait.done():
                raise TimeoutError
        finally:
            wait.discard(self._job)
            del wait.done
        return True

    def close(self) -> None:
        self._job.cancel()
        self._job.detach()
        self._batches.clear()
        self._size = self._pending = 0


class Results(islice):  # type: ignore[type-arg]  # for its `__next__`, which is in C
    """The iterator of a map. To close it cancels what is left, as do an error and a timeout."""

    _reader: Reader
    _results: Any

    def __new__(cls, reader: Reader, pool: object) -> Self:
        results = reader.results(None if reader.is_read else pool)
        self = super().__new__(cls, results, None)
        self._reader, self._results = reader, results
        return self

    def close(self) -> None:
        self._results.close()
        self._reader.close()  # a generator that has not started runs no `finally`

    def __len__(self) -> int:
        """How many results are left. `tqdm` asks this, and not for a length hint."""
        if (left := self._reader.count_left()) is None:
            raise TypeError("this map's input has no length, and has not all been read")
        return left

    def __length_hint__(self) -> int:
        return self._reader.count_left() or NotImplemented

    def __bool__(self) -> bool:
        return True


def _size_of(items: object) -> int | None:
    """A huge range cannot say, and the results of a map that is still being read may not."""
    try:
        return len(items) if isinstance(items, Sized) else None
    except (TypeError, OverflowError, NotImplementedError):
        return None
