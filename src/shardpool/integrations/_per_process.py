"""A container that a forked child does not share with its parent.

Without the GIL, a child can inherit a dict or set locked, if threads were contending for it.
"""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Calling it gives this process's value, which `make` supplies on first need."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}  # Each process adds one, in a single step.

    def __call__(self) -> T:
        if (pid := os.getpid()) in self._values:
            return self._values[pid]
        return self._values.setdefault(pid, self._make())
