"""A bounded, lock-free FIFO for any number of producers and consumers.

Items sit in an array of slots. Two queues of slot numbers, the free and the filled, pass each slot
round. No step waits for another thread: a retry happens only because someone else's operation
advanced. A thread that is paused keeps at most the one slot that it holds out of use.

The index queue is the "naive circular queue" of Nikolaev, "A Scalable, Portable, and
Memory-Efficient Lock-Free FIFO Queue" (2019).
"""

import weakref
from collections import deque
from typing import Any, Protocol


class _Exchange(Protocol):
    success: bool


class _Word(Protocol):
    def load(self) -> int: ...
    def store(self, value: int, /) -> None: ...
    def cmpxchg_strong(self, expected: int, desired: int, /) -> _Exchange: ...


def _word(value: int) -> _Word:
    """A sequentially consistent 64-bit integer."""
    import atomics

    word: _Word = atomics.atomic(width=8, atype=atomics.UINT)
    word.store(value)
    return word


class _IndexQueue:
    """A queue of the numbers below `size`. Each is in it at most once, so it is never full.

    Positions only grow. A cell holds `lap * size + number`, so it says in which lap it was written,
    and a stale compare-exchange cannot succeed. Every word is written by compare-exchange alone.
    """

    def __init__(self, size: int, *, full: bool) -> None:
        self._size = size
        self._cells = [_word(size + number if full else 0) for number in range(size)]
        self._head = _word(size)
        self._tail = _word(2 * size if full else size)
        # Held from outside, the words are not finalized along with a dropped pool, whose own
        # finalizer has yet to empty the ring.
        weakref.finalize(self, id, (self._cells, self._head, self._tail))

    def put(self, number: int) -> None:
        size = self._size
        while True:
            tail = self._tail.load()
            lap, index = divmod(tail, size)
            cell = self._cells[index]
            seen = cell.load()
            if seen // size == lap:
                # Written by a producer that has not moved the tail yet: move it for them.
                self._tail.cmpxchg_strong(tail, tail + 1)
            elif seen // size == lap - 1 and cell.cmpxchg_strong(seen, lap * size + number).success:
                self._tail.cmpxchg_strong(tail, tail + 1)
                return

    def get(self) -> int | None:
        size = self._size
        while True:
            head = self._head.load()
            lap, index = divmod(head, size)
            written, number = divmod(self._cells[index].load(), size)
            if written == lap - 1:
                return None
            if written == lap and self._head.cmpxchg_strong(head, head + 1).success:
                return number

    def count(self) -> int:
        tail = self._tail.load()
        return max(0, tail - self._head.load())


class _LockingIndexQueue:
    """The same on a deque, whose own lock guards each step, for where `atomics` is missing."""

    def __init__(self, size: int, *, full: bool) -> None:
        self._numbers = deque(range(size if full else 0))
        self.put, self.count = self._numbers.append, self._numbers.__len__

    def get(self) -> int | None:
        try:
            return self._numbers.popleft()
        except IndexError:
            return None


def _index_queue(size: int, *, full: bool) -> _IndexQueue | _LockingIndexQueue:
    try:
        return _IndexQueue(size, full=full)
    except ImportError:
        return _LockingIndexQueue(size, full=full)


class Ring:
    """A push is two steps, `reserve` and `publish`, so that admission can come before the work."""

    def __init__(self, capacity: int) -> None:
        self._free = _index_queue(capacity, full=True)
        self._filled = _index_queue(capacity, full=False)
        self._slots: list[Any] = [None] * capacity  # each written by the holder of its number

    def reserve(self) -> int | None:
        """Take a slot to `publish` or `cancel`, or return None if there is none."""
        return self._free.get()

    def publish(self, slot: int, item: object) -> None:
        """Put `item` at the back of the queue."""
        self._slots[slot] = item
        self._filled.put(slot)

    def cancel(self, slot: int) -> None:
        """Give a reserved slot back."""
        self._free.put(slot)

    def pop(self) -> Any:
        """Take the oldest item, or return None."""
        slot = self._filled.get()
        if slot is None:
            return None
        item, self._slots[slot] = self._slots[slot], None
        self._free.put(slot)
        return item

    def count(self) -> int:
        """How many items it holds; exact only while no operation is under way."""
        return self._filled.count()
