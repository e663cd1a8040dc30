"""Lets our threads import what a caller who waits for them is still importing.

A module that uses a pool as it loads holds its own import lock. If `connect` imports that module,
as is usual round a circular import, it would wait for the lock on our thread while the lock's
holder waits for the dial. Called directly, it would get the half-loaded module. So it does here.
"""

import weakref
from collections.abc import Callable
from importlib import _bootstrap
from threading import get_ident
from typing import Any, TypeVar

from .threads import is_ours

T = TypeVar("T")

# By name, weak references to the locks of the modules that are being imported.
_module_locks: dict[str, weakref.ref[Any]] = getattr(_bootstrap, "_module_locks", {})


class _SharedLock:
    """Stands in for a module's lock. Our threads pass, and all others meet the real one."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def acquire(self) -> bool:
        return is_ours() or bool(self._real.acquire())

    def release(self) -> None:
        if not is_ours():
            self._real.release()


def sharing_imports(wait: Callable[[], T]) -> T:
    """Make a call that may wait for our threads."""
    if not _module_locks or is_ours():
        return wait()
    held = {
        name: (reference, _SharedLock(lock))
        for name, reference in _module_locks.copy().items()
        if getattr(lock := reference(), "owner", None) == get_ident()
    }
    try:
        _module_locks.update({name: weakref.ref(shared) for name, (_, shared) in held.items()})
        return wait()
    finally:
        _module_locks.update({name: reference for name, (reference, _) in held.items()})
