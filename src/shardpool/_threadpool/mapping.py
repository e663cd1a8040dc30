"""The iterators that `map` returns. Each cancels what is left if it is closed, or raises."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import Context
from itertools import count, islice, repeat
from math import inf
from typing import Any

from .batch import Batch
from .waker import time_left
from .workers import Workers

_FIRST_BATCH = 32
_LARGEST_BATCH = 16_384
# Reading these runs no user code and cannot block, so many items are read before any is queued.
_IN_MEMORY = {
    list, tuple, range, str, bytes, set, frozenset, dict, deque, count, repeat,
    type({}.keys()), type({}.values()), type({}.items()),
}  # fmt: skip


class BatchedMap:
    """Reads items into batches, and gives their results. One thread at a time uses it."""

    def __init__(
        self,
        workers: Workers,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        context: Context | None,
        buffersize: int | None,
    ) -> None:
        self._workers = workers
        self._fn = fn
        self._context = context
        self._buffersize = buffersize
        self._star = len(iterables) != 1
        self._in_memory = _IN_MEMORY.issuperset(map(type, iterables))
        self._unread = zip(*iterables, strict=False) if self._star else iter(iterables[0])
        self._batches: deque[Batch] = deque()
        self._read = 0
        self._submitted = 0  # the pool's count of jobs, just after the last were added
        self._retired = 0  # the items of the batches that have left `_batches`
        self._read_until(buffersize or inf)

    def results(self, deadline: float | None, _pool: object) -> Iterator[Any]:
        """`_pool` is only held: a pool that is collected accepts no more items."""
        batches, ahead = self._batches, self._buffersize
        step = max(1, ahead // 4) if ahead and self._in_memory else 1  # results between readings
        try:
            while batches:
                batch = batches[0]
                if ahead:
                    self._read_until(self._retired + batch.taken + ahead + 1)
                if batch.taken == batch.size:
                    self._retired += batches.popleft().size
                    continue
                if not batch.done():
                    self._workers.nesting.wait_for(batch, deadline)
                    if not batch.done():
                        raise TimeoutError
                if batch.next_is_future():
                    yield batch.take().result(time_left(deadline))
                else:
                    yield from islice(batch, step) if ahead else batch
        finally:
            while batches:
                batches.pop().cancel()  # the last first, so that no worker moves on to them

    def _read_until(self, total: float) -> None:
        while self._read < total:
            wanted = int(min(total - self._read, _LARGEST_BATCH)) if self._in_memory else 1
            if not (items := list(islice(self._unread, wanted))):
                self._unread = iter(())
                return
            self._submitted = self._workers.add_items(self._batch_for(len(items)), items)
            self._read += len(items)

    def _batch_for(self, items: int) -> Batch:
        last = self._batches[-1] if self._batches else None
        # An item that joined it would pass any job submitted since, and might then wait for that.
        is_newest = self._workers.counts.submitted == self._submitted
        if last is not None and is_newest and last.size + items <= last.capacity:
            return last
        grown = _FIRST_BATCH if last is None else 2 * last.size
        capacity = max(items, min(grown, self._buffersize or _LARGEST_BATCH, _LARGEST_BATCH))
        batch = Batch(self._workers, self._fn, capacity, self._star, self._in_memory, self._context)
        self._batches.append(batch)
        return batch


def results_of_futures(
    sent: deque[Future[Any]], unsent: Iterator[Future[Any]], deadline: float | None
) -> Iterator[Any]:
    """For items that each need a future anyway."""
    try:
        while sent:
            sent.extend(islice(unsent, 1))
            sent[0].exception(time_left(deadline))
            yield sent.popleft().result()
    finally:
        while sent:
            sent.popleft().cancel()
