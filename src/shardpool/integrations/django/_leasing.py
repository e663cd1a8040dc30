"""A `DatabaseWrapper`'s hold on a pooled connection, for any driver.

The connection goes back to the pool when Django closes it or its thread ends, and a forked child
never uses its parent's.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper

from shardpool.adapters import PerProcess, keep_forever

_T = TypeVar("_T")

_this_process = PerProcess(object)


class _Lease(Protocol):
    """A `Lease`, or the stand-in's `Loan`."""

    @property
    def conn(self) -> Any: ...
    def release(self) -> object: ...
    def take(self) -> object: ...


class _CheckedForFork(Generic[_T]):
    """A wrapper's attribute that, in a forked child, first drops the parent's connection."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "LeasingWrapper | None", owner: type | None = None) -> _T:
        if wrapper is None:
            return self  # type: ignore[return-value]
        wrapper._notice_fork()
        try:
            return wrapper.__dict__[self._name]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, wrapper: "LeasingWrapper", value: _T) -> None:
        wrapper._notice_fork()
        wrapper.__dict__[self._name] = value

    def __delete__(self, wrapper: "LeasingWrapper") -> None:  # as `mock.patch` does
        wrapper.__dict__.pop(self._name, None)


class LeasingWrapper(BaseDatabaseWrapper):  # type: ignore[misc]
    """One thread uses it at a time."""

    # Django reads one of these two before it uses a connection or leaves an `atomic` block.
    connection = _CheckedForFork[Any]()
    closed_in_transaction = _CheckedForFork[bool]()

    _known_by: ClassVar[str]
    """An attribute whose value is one pooled connection's alone, even behind a tracer's proxy."""

    _process: object = None  # The one that this wrapper was last used in.
    # The lease, and the set of the thread that took it.
    _held: "tuple[_Lease, set[LeasingWrapper]] | None" = None

    def _hold(self, lease: _Lease) -> None:
        """Keep the lease until Django closes its connection."""
        self._held = lease, _this_thread.state.add(self)

    def connect(self) -> None:
        if replaced := self._pop_lease():  # It was never closed, and Django is about to forget it.
            replaced.take()
        super().connect()

    def _close(self) -> None:
        if (connection := self.connection) is None:
            return
        lease, mark = self._pop_lease(), self._known_by
        if lease and getattr(connection, mark, None) is getattr(lease.conn, mark):
            self.connection = None
            lease.release()
            return
        if lease:  # The user has assigned another.
            lease.take()
        with self.wrap_database_errors:
            self._close_unheld()

    def _close_unheld(self) -> None:
        """Close a connection that `connect` did not borrow."""
        self.connection.close()

    def _pop_lease(self) -> _Lease | None:
        self._notice_fork()
        if self._held is None:
            return None
        (lease, holders), self._held = self._held, None
        holders.discard(self)
        return lease

    def _notice_fork(self) -> None:
        if self._process is not (process := _this_process()):
            self._process = process
            if (inherited := vars(self).get("connection")) is not None or self._held:
                keep_forever((inherited, self._held))
                self._held = None
                self._let_go()

    def _let_go(self) -> None:
        """Do what `close` does, without its checks on the calling thread."""
        self.connection, self.run_on_commit = None, list[Any]()
        if self.in_atomic_block:
            self.closed_in_transaction = self.needs_rollback = True
        if lease := self._pop_lease():
            lease.release()


class _ThreadState:
    """Returns a thread's connections when it ends, which Django does only after a request."""

    def __init__(self) -> None:
        self._holders: set[LeasingWrapper] = set()  # Its own lock guards each single step.
        self._pid = 0  # Written by the thread itself.

    def add(self, wrapper: LeasingWrapper) -> set[LeasingWrapper]:
        self._pid = os.getpid()
        self._holders.add(wrapper)
        return self._holders

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        # A forked child collects the state of its parent's other threads, whose locks may be held.
        if self._pid == getpid() and not is_finalizing():
            for wrapper in self._holders.copy():
                if not wrapper.allow_thread_sharing:
                    wrapper._let_go()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_this_thread = _ThisThread()
