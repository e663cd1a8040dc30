"""Lets work that is done for a caller import what that caller is still importing.

A module that uses a pool as it loads holds its own import lock. If `connect` imports that module,
as is usual round a circular import, it would wait for the lock on our thread while the lock's
holder waits for the dial. Called directly, it would get the half-loaded module. So it does here.
"""

import sys
import weakref
from collections.abc import Callable
from importlib import _bootstrap
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

from .threads import KNOWN_INTERPRETER

T = TypeVar("T")

# By name, weak references to the locks of the modules that are being imported.
module_locks: dict[str, weakref.ref[Any]] = (
    vars(_bootstrap)["_module_locks"] if KNOWN_INTERPRETER else {}
)


class _SharedLock:
    """Stands in for a module's lock. Whom it admits passes, and all others meet the real one."""

    def __init__(self, real: Any, admits: Callable[[], bool]) -> None:
        self._real = real
        self._admits = admits

    def acquire(self) -> bool:
        return self._admits() or bool(self._real.acquire())

    def release(self) -> None:
        if not self._admits():
            self._real.release()


def _is_importing() -> bool:
    """Asked of the stack. Were threads to contend for the table, a fork could find it locked."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(_bootstrap):
        frame = frame.f_back
    return frame is not None


def sharing_imports(wait: Callable[[], T], admits: Callable[[], bool]) -> T:
    """Call `wait`. `admits` says, on another thread, whether that is doing the awaited work."""
    if not (module_locks and _is_importing()):
        return wait()
    held = {
        name: (reference, _SharedLock(lock, admits))
        for name, reference in module_locks.copy().items()
        if getattr(lock := reference(), "owner", None) == get_ident()
    }
    try:
        module_locks.update({name: weakref.ref(shared) for name, (_, shared) in held.items()})
        return wait()
    finally:
        module_locks.update({name: reference for name, (reference, _) in held.items()})
