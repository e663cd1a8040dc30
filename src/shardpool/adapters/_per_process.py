"""A container that a forked child does not share with its parent.

Without the GIL, a child can inherit a dict or set locked, if threads were contending for it.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from .._runtime.process import Mark, keep_forever, this_process

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Calling it gives this process's value, which `make` supplies on first need.

    It sees any fork, also one that runs no Python hooks. Once a child has called it, the
    inherited value is never finalized. Of two values that racing threads make, one is dropped.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # By the id of a mark, which each entry keeps alive. Each process adds one, atomically.
        self._values: dict[int, tuple[Mark, T]] = {}
        self._latest: tuple[Mark, T] | None = None  # within a process, every writer stores the same

    def __call__(self) -> T:
        if (latest := self._latest) is None or not latest[0][0]:
            if latest is not None:
                keep_forever(latest)
            mark = this_process()
            latest = self._latest = self._values.setdefault(id(mark), (mark, self._make()))
        return latest[1]
