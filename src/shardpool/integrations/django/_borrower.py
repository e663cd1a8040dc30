"""What Django takes for one connection: it holds a pooled one only while something needs it.

A statement borrows a connection and returns it. A transaction or an open cursor *keeps* it until
that ends. A change to the session *pins* it until Django closes the connection, as it does when a
request ends. So nothing that a connection of its own would remember is lost.
"""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from shardpool import Lease, PoolClosed
from shardpool.adapters import pin, report_error
from shardpool.adapters.sql import UNKNOWN, WRITES, Session
from shardpool.integrations.django._pool import DatabasePool

_T = TypeVar("_T")

_STILL_UP = 1.0  # how long a server that was reached is taken to be there


class Borrower(ABC):
    """Lasts from Django's `connect()` to its `close()`.

    Threads may share a wrapper, and the collector closes cursors on any, so `_lock` guards the
    fields. A forked child reads only `mark`, as it may have inherited the lock held.
    """

    proxy_type: ClassVar[type[Any]]

    def __init__(self, wrapper: Any, pool: DatabasePool) -> None:
        self.wrapper, self.mark = wrapper, wrapper._process
        self.pool: Any = pool
        self.proxy = self.proxy_type(self)
        self.conn: Any = None
        """The driver's connection, while one is held."""
        self.autocommit = True
        self.closed = False
        self.failure: Exception | None = None
        """The first error in the open transaction that no rollback has answered."""
        self.wrote_at: set[int] = set()
        """The depths of the open `atomic` blocks that have written."""
        self._lock = threading.RLock()
        self._lease: Lease[Any] | None = None
        self._uses = 0  # the statements and cursors that are open on `conn`
        self._pinned = pool.per_session
        self._exposed = False  # whether the application has had the driver's connection
        self._kept_in: set[Borrower] | None = None  # while a lease outlasts its statement
        self._checked: set[Session] = set()

    def open(self, *, statement_follows: bool) -> None:
        """Raise if the server cannot be reached, but spare most statements a second wait."""
        pool, moment = self.pool, time.monotonic()
        if self._pinned or not statement_follows or moment - pool.reached_at > _STILL_UP:
            self.use(lambda conn: None)
            if not self._pinned:
                pool.reached_at = moment

    def use(self, work: Callable[..., _T], *args: Any) -> _T:
        """Call `work(conn, *args)`, and then return the connection unless it is still needed."""
        if not self.mark[0]:
            raise self.wrapper.Database.InterfaceError("this connection is the parent process's")
        with self._lock:
            self._uses += 1
            try:
                if self._lease is None:
                    self._borrow()
                return work(self.conn, *args)
            except BaseException as error:
                if self._lease is not None:
                    self._note_failure(self._lease, error)
                raise
            finally:
                self._uses -= 1
                if self._lease is not None:
                    self._settle()

    def execute(self, sql: object, send: Callable[[], _T]) -> _T:
        """Within `use`, run the application's statement."""
        result = send()
        depth = len(self.wrapper.atomic_blocks)
        if depth and depth not in self.wrote_at and self.effects_of(sql) & WRITES:
            self.wrote_at.add(depth)
        return result

    def effects_of(self, sql: object) -> int:
        session: Session = self.pool.session(self.conn)
        return session.catalog.effects_of(sql) if isinstance(sql, str | bytes) else UNKNOWN

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Hold one connection for the whole block, which may end on any thread."""
        self.use(self._count_use, 1)
        try:
            yield
        finally:
            self.if_held(self._count_use, -1)

    def if_held(self, work: Callable[..., object], *args: Any) -> None:
        if self._lease is not None and self.mark[0]:
            with self._lock:
                if self._lease is not None:
                    self.use(work, *args)

    def expose(self) -> Any:
        """Give the driver's connection to the application, which may do anything with it."""
        if self._exposed and self.conn is not None and self.mark[0]:
            return self.conn
        return self.use(self._expose)

    def set_autocommit(self, value: bool) -> None:
        self._require_open()
        self.if_held(self._set_autocommit, value)
        self.autocommit = value

    def end_transaction(self, method: str) -> None:
        """Call the driver's `commit` or `rollback`."""
        self._require_open()
        self.if_held(lambda conn: getattr(conn, method)())
        self.failure = None

    def close(self) -> None:
        if self.mark[0]:
            with self._lock:
                self.closed = True
                if self._lease is not None:
                    self._give_back()
                elif self.conn is not None:  # as `abandon` left it
                    self.pool.manager.disconnect(self.conn)

    def abandon(self) -> None:
        """Free the place of one that was never closed, and spare what the application has of it."""
        with self._lock:
            if self._exposed and self._lease is not None:
                self.closed, self.conn = True, self._forget_lease().take()
            else:
                self.close()

    def _require_open(self) -> None:
        if self.closed or not self.mark[0]:
            raise self.wrapper.Database.InterfaceError(
                "the connection is closed, as it is when its request ends: get another cursor"
            )

    def _borrow(self) -> None:
        self._require_open()
        while self._lease is None:
            try:
                self._lease = self.pool.borrow(self._checked)
            except PoolClosed as error:
                if (successor := self.wrapper._database_pool()) in (None, self.pool):
                    raise self.pool.refusal(error) from error
                self.pool = successor  # `close_pool()` has replaced it.
        self.conn = self._lease.conn
        self._set_up(self.conn)

    def _set_up(self, conn: Any) -> None:
        """Give a connection that has just been borrowed what this one has been told."""
        if not self.autocommit:
            self._apply_autocommit(conn, False)

    def _set_autocommit(self, conn: Any, value: bool) -> None:
        self._apply_autocommit(conn, value)
        self.autocommit = value

    def _count_use(self, conn: Any, change: int) -> None:
        self._uses += change

    def _expose(self, conn: Any) -> Any:
        self._exposed = True
        self._pin("use of connection.connection")
        return conn

    def _note_failure(self, lease: Lease[Any], error: BaseException) -> None:
        if isinstance(error, Exception):
            report_error(lease, error)
            if self.wrapper.atomic_blocks:
                self.failure = self.failure or error
        if not self.pool.manager.survives(self.conn, error):
            if self._kept_in is None and self.autocommit and not self._pinned:
                self._give_back()
            else:  # What was lost with it must not go unnoticed on another.
                self._pinned = True

    def _settle(self) -> None:
        if not self._pinned and self.pool.session(self.conn).changed:
            self._pin("a change to the session")
        if not (self._pinned or self._uses or not self.autocommit or self._is_busy(self.conn)):
            self._give_back()
        elif self._kept_in is None:
            self._kept_in = _this_thread.state.add(self)

    def _pin(self, reason: str) -> None:
        if not self._pinned and self._lease is not None:
            self._pinned = True
            pin(self._lease, reason)

    def _give_back(self) -> None:
        self._forget_lease().release()

    def _forget_lease(self) -> Lease[Any]:
        lease, self._lease, self.conn = self._lease, None, None
        if self._kept_in is not None:
            self._kept_in.discard(self)
            self._kept_in = None
        assert lease is not None
        return lease

    @abstractmethod
    def cursor(self, name: str | None) -> Any: ...

    @abstractmethod
    def _apply_autocommit(self, conn: Any, value: bool) -> None: ...

    @abstractmethod
    def _is_busy(self, conn: Any) -> bool:
        """Whether it has a transaction open, or results still to be read."""


class _ThreadState:
    """Returns a thread's connections when it ends, which Django does only after a request."""

    def __init__(self) -> None:
        self._keeping: set[Borrower] = set()  # Its own lock guards each single step.
        self._pid = 0  # Written by the thread itself.

    def add(self, borrower: Borrower) -> set[Borrower]:
        if self._pid != (pid := os.getpid()):
            self._pid, self._keeping = pid, set()
        self._keeping.add(borrower)
        return self._keeping

    def wrappers(self) -> list[Any]:
        """Those that keep a connection for this thread alone."""
        keeping = [each.wrapper for each in self._keeping.copy() if each.mark[0]]
        return [wrapper for wrapper in keeping if not wrapper.allow_thread_sharing]

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        # A forked child collects the state of its parent's other threads, whose locks may be held.
        if self._pid == getpid() and not is_finalizing():
            for wrapper in self.wrappers():
                wrapper._let_go()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_this_thread = _ThisThread()


def keeping_on_this_thread() -> list[Any]:
    """The wrappers that hold a connection between statements."""
    return _this_thread.state.wrappers()
