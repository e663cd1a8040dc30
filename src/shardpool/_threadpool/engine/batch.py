"""Some of the items of one `map`, and their results. Items start strictly in order.

Any thread may run or drop items. One thread at a time reads them in, and takes the results.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from itertools import islice, repeat, starmap
from types import CoroutineType
from typing import Any, Self

from ..._engine import now

_TURN_SECONDS = 0.001


class Tally:
    """Counts of jobs. It has one writer, and anyone reads."""

    started = completed = failed = cancelled = 0
    began = 0.0  # when the latest started, to within a few milliseconds
    has_scope = 0  # whether that job, if it returns, needs a call of `end_job`

    def end_job(self) -> None:
        raise NotImplementedError


class BatchBase:
    """Iterating takes the results that are ready, and stops at a future.

    With `star`, an item is a tuple of arguments. With `context`, each call gets a copy of it.
    Unless it is `ordered`, outcomes come in the order in which they settled.
    """

    settle: Callable[[Any, Any, bool], Any]  # makes a future of an item's error or coroutine
    wake: Callable[[], None]  # the outcome that `watch_next` was called for is there

    def __init__(
        self, fn: Any, capacity: int, star: bool, ordered: bool, context: Context | None, /
    ) -> None:
        self._fn, self._star, self._context = fn, star, context
        self.capacity = capacity
        self.size = self.taken = 0  # written by the reader
        self._watched = -1  # likewise
        self.listed = 0  # whether a worker will come for more unasked; under the scheduler's lock
        self._read: deque[tuple[int, Any]] = deque()
        self._ready: deque[tuple[int, Any]] = deque()  # to pop an item is to claim it
        self._places = None if ordered else deque(range(capacity))
        self._outcomes: dict[int, tuple[Any, bool]] = {}  # each with whether it is a future

    def fill(self, items: Iterator[Any], count: int, /) -> bool:
        """Read up to `count` items, or one if it is not listed. False if there are no more."""
        stop = min(self.size + count, self.capacity)
        for item in islice(items, stop - self.size):
            self._read.append((self.size, item))
            self.size += 1
            if not self.listed:
                return True
        return self.size == stop

    def release(self) -> int:
        """Let the items that have been read start, and return how many are new."""
        count = len(self._read)
        # In one call, as a signal handler may shut the pool down, and so come here too.
        with suppress(IndexError):
            self._ready.extend(starmap(self._read.popleft, repeat((), count)))
        return count

    @property
    def released(self) -> int:
        """How many may start, or have."""
        return self.size - len(self._read)

    @property
    def ready(self) -> int:
        """How many are released and have not started."""
        return len(self._ready)

    def run(self, thread: Tally, count: int, /) -> None:
        """Run up to `count` items, and start none after about a millisecond."""
        began = now()
        ends = began + _TURN_SECONDS
        for index, item in islice(self._claims(), count):
            thread.began = began
            thread.started += 1
            if self._context is None:
                self._publish(index, self._call(item, thread))
            else:
                self._publish(index, self._context.copy().run(self._call, item, thread))
            if (began := now()) >= ends:
                return

    def drop(self, future: Any, /) -> int:
        """Give each ready item `future` for its outcome, and return how many there were."""
        return len([self._publish(index, (future, True)) for index, _ in self._claims()])

    def done(self) -> bool:
        """Whether the next outcome is there."""
        return self.taken in self._outcomes

    def watch_next(self) -> None:
        """Have `wake` called when it is. Ask `done` afterwards."""
        self._watched = self.taken

    def take_future(self) -> Any:
        """The next outcome if that is a future, or else None."""
        return self._take() if self.done() and self._outcomes[self.taken][1] else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self.done() or self._outcomes[self.taken][1]:
            raise StopIteration
        return self._take()

    def _take(self) -> Any:
        self.taken += 1
        return self._outcomes.pop(self.taken - 1)[0]

    def _claims(self) -> Iterator[tuple[int, Any]]:
        try:
            while True:
                yield self._ready.popleft()
        except IndexError:
            return

    def _call(self, item: Any, thread: Tally) -> tuple[Any, bool]:
        try:
            result = self._fn(*item) if self._star else self._fn(item)
        except BaseException as error:
            return self.settle(thread, error, True), True
        if type(result) is CoroutineType:
            return self.settle(thread, result, False), True
        thread.completed += 1
        if thread.has_scope:
            thread.end_job()
        return result, False

    def _publish(self, index: int, outcome: tuple[Any, bool]) -> int:
        if self._places is not None:
            index = self._places.popleft()
        self._outcomes[index] = outcome
        if self._watched == index:
            self.wake()
        return index
