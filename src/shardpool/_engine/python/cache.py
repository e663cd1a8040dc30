"""A shard's most recent returns: a stack that its owner uses, and that any thread may empty."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Each step is one atomic call, so of the owner and a thief only one gets an item."""

    __slots__ = ("items", "push", "newest")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.push = self.items.append
        # Pops, and raises IndexError if it is empty. It is an iterator because a `for`, unlike a
        # call, stores its item before a signal handler can raise and lose it.
        self.newest = iter(self.items.pop, None)

    def drain_into(self, older: list[T]) -> None:
        """As any thread: move every item to the end of a list, oldest first."""
        try:
            while self.items:
                older.append(self.items.popleft())
        except IndexError:
            pass  # the owner took the last one
