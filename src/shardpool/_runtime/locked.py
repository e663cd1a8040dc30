"""Holding a re-entrant lock so that no signal can leave it held.

`with lock:` does not promise that: CPython 3.14 may run a signal handler between `__enter__` and
the block, and then skips `__exit__`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    """Run `method`, called with positional arguments, under the `RLock` in `self._lock`."""

    @functools.wraps(method)
    def call(self: Any, *args: Any) -> Any:
        lock = self._lock
        try:
            lock.acquire()
            return method(self, *args)
        finally:
            try:
                lock.release()
            except RuntimeError:  # a signal ended the wait for it
                pass

    return cast(Method, call)
