"""What outlives its context: objects inherited through a fork, and finalizers."""

import ctypes
import os
import sys
from collections.abc import Callable


def in_forked_child(hook: Callable[[], object]) -> None:
    """Have every forked child call `hook`, while it has one thread.

    A hook must replace, and never clear, a dict or set that threads contend for. Without the GIL,
    the fork may come just as its lock is handed to a thread that the child will not have.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)


def keep_forever(inherited: object) -> None:
    """Never finalize `inherited` or anything it refers to, not even at exit.

    A forked child shares its parent's sockets and selectors. Finalizing one there could end the
    parent's session, or stop the parent's loop from waking.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class OnCollect:
    """Calls back when it is collected; in a `threading.local`, that is when its thread ends.

    It stays silent in a forked child, which collects other threads' locals before any fork hook
    runs, and at interpreter exit, when a frozen daemon thread may hold any lock.
    """

    __slots__ = ("_callback", "_pid", "__weakref__")

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._pid = os.getpid()

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        if not is_finalizing() and getattr(self, "_pid", None) == getpid():
            self._callback()
