"""Some of the items of one `map`, and their results. Each item is claimed, and settled, by itself.

Any thread may run or drop items. One thread at a time adds them, and one takes the results.
"""

from collections.abc import Callable
from contextvars import Context
from types import CoroutineType
from typing import Any, Self


class Tally:
    """Counts of jobs. Each has one writer, and anyone reads."""

    __slots__ = ("started", "completed", "failed", "cancelled")

    def __init__(self) -> None:
        self.started = self.completed = self.failed = self.cancelled = 0


class BatchBase:
    """Iterating takes the results that are ready, in order, and stops at a future.

    With `star`, an item is a tuple of arguments. With `context`, each call gets a copy of it.
    With `keep`, an item may be held until its result is taken: the C twin does so, because an
    object is cheapest to let go of on the thread that made it.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        capacity: int,
        star: bool,
        keep: bool,
        context: Context | None,
        /,
    ) -> None:
        self._fn = fn
        self._star = star
        self._context = context
        self.capacity = capacity
        self.size = 0  # written by `extend`
        self.taken = 0  # written by the taker
        self._watched = -1  # likewise
        self._unstarted: dict[int, Any] = {}  # to pop an item is to claim it
        self._outcomes: dict[int, tuple[Any, bool]] = {}  # each with whether it is a future
        self._low = 0  # no earlier item is unstarted; anyone writes, and a stale value holds too

    def settle(self, outcome: Any, raised: bool, /) -> Any:
        """Make a future of an item's error or coroutine. It is called in the item's context."""
        raise NotImplementedError

    def wake(self) -> None:
        """The item that `watch_next` was called for has settled."""
        raise NotImplementedError

    def extend(self, items: list[Any], /) -> None:
        if len(items) > self.capacity - self.size:
            raise ValueError("the batch has no room for these items")
        self._unstarted.update(enumerate(items, self.size))
        self.size += len(items)

    def first_unstarted(self) -> int | None:
        index, size = self._low, self.size
        while index < size and index not in self._unstarted:
            index += 1
        self._low = index
        return index if index < size else None

    def run_range(self, start: int, stop: int, tally: Tally, /) -> None:
        """Run those items of the range that are still unstarted when their turn comes."""
        for index in range(max(start, 0), min(stop, self.size)):
            try:
                item = self._unstarted.pop(index)
            except KeyError:
                continue
            tally.started += 1
            if self._context is None:
                self._publish(index, self._call(item, tally))
            else:
                self._publish(index, self._context.copy().run(self._call, item, tally))

    def drop(self, future: Any, /) -> int:
        """Give each unstarted item `future` for its outcome, and return how many there were."""
        dropped = 0
        for index in range(self._low, self.size):
            if self._unstarted.pop(index, self) is not self:
                self._publish(index, (future, True))
                dropped += 1
        return dropped

    def done(self) -> bool:
        """Whether the next item to be taken has settled."""
        return self.taken in self._outcomes

    def watch_next(self) -> None:
        """Have `wake` called when that item settles. Ask `done` afterwards."""
        self._watched = self.taken

    def next_is_future(self) -> bool:
        return self.done() and self._outcomes[self.taken][1]

    def take(self) -> Any:
        """The next item's result or future."""
        if not self.done():
            raise ValueError("the next item has not settled")
        self.taken += 1
        return self._outcomes.pop(self.taken - 1)[0]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self.done() or self.next_is_future():
            raise StopIteration
        return self.take()

    def _call(self, item: Any, tally: Tally) -> tuple[Any, bool]:
        try:
            result = self._fn(*item) if self._star else self._fn(item)
        except BaseException as error:
            return self.settle(error, True), True
        if type(result) is CoroutineType:
            return self.settle(result, False), True
        tally.completed += 1
        return result, False

    def _publish(self, index: int, outcome: tuple[Any, bool]) -> None:
        self._outcomes[index] = outcome
        if self._watched == index:
            self.wake()
