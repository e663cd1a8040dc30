"""What Django takes for one connection: it holds a pooled one only while something needs it.

A statement borrows a connection and returns it. A transaction or an open cursor *keeps* it until
that ends. A change to the session *pins* it until Django closes the connection, as it does when a
request ends. So nothing that a connection of its own would remember is lost.
"""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from shardpool import Lease, PoolClosed, cancelled
from shardpool.adapters import follow_job, pin, process_mark, report_error
from shardpool.adapters.sql import UNKNOWN, WRITES, Session
from shardpool.integrations.django._pool import DatabasePool

_T = TypeVar("_T")

_STILL_UP = 1.0  # how long a server that was reached is taken to be there


class _OnConnection:
    """A wrapper as Django's own methods must see it: with the driver's connection."""

    connection: Any

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)


class Borrower(ABC):
    """Lasts from Django's `connect()` to its `close()`.

    Threads may share a wrapper, and the collector closes cursors on any, so `_lock` guards the
    fields. A forked child reads only `mark`, as it may have inherited the lock held.
    """

    proxy_type: ClassVar[type[Any]]
    cursor_types: ClassVar[tuple[type[Any], type[Any]]]
    """Those for a cursor with no name, and with one."""

    def __init__(self, wrapper: Any, pool: DatabasePool) -> None:
        self.wrapper, self.mark = wrapper, wrapper._process
        self.pool: Any = pool
        self.proxy = self.proxy_type(self)
        self.on_connection = _OnConnection(wrapper)
        self.conn: Any = None
        """The driver's connection, while one is held."""
        self.autocommit = True
        self.closed = False
        self.settings: dict[str, Any] = {}
        """Attributes of the driver's connection, which each one that is borrowed is given."""
        self.checked: set[Session] = set()
        """The sessions that have passed the pool's `check` in this request."""
        self._lock = threading.RLock()
        self._returning = threading.RLock()  # keeps a cancel from reaching the next borrower
        self._lease: Any = None
        self._uses = 0  # the statements and cursors that are open on `conn`
        self._pinned = pool.per_session
        self._exposed = False  # whether the application has had the driver's connection
        self._spares_cursors = False  # whether those that are open outlast `close`
        self._kept_in: set[Borrower] | None = None  # while a lease outlasts its statement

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
                    needed = self._pinned or not self.autocommit or self._is_busy(self.conn)
                    if self._uses or (needed and not self.closed):
                        self._keep()
                    else:
                        self._give_back()

    def note_statement(self, sql: object) -> None:
        """Within `use` and an `atomic` block, say that the application's statement succeeded."""
        depth, wrote_at = len(self.wrapper.atomic_blocks), self.wrapper._wrote_at
        if depth not in wrote_at and self.effects_of(sql) & WRITES:
            wrote_at.add(depth)

    def note_unseen_writes(self) -> None:
        """Those on the driver's own cursors count for the outermost block."""
        if self._exposed and self._lease is not None and self.pool.session(self.conn).unsaved:
            self.wrapper._wrote_at.add(1)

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
        if not (self._exposed and self.conn is not None and self.mark[0]):
            self.use(self._expose)
        if (lease := self._lease) is not None:
            follow_job(lease)
        return self.conn

    def interrupt(self, method: str, /, **options: Any) -> None:
        """Cancel the running statement from any thread, though its own thread holds `_lock`."""
        if self.mark[0]:
            with self._returning:
                if self.conn is not None:
                    getattr(self.conn, method)(**options)

    def set_autocommit(self, value: bool) -> None:
        self._require_open()
        self.if_held(self._set_autocommit, value)
        self.autocommit = value

    def assign(self, name: str, value: object) -> None:
        """Set an attribute that the server knows nothing of, and that each return restores."""
        self.settings[name] = value
        self.if_held(setattr, name, value)

    def commit(self) -> None:
        self._require_open()
        if self._lease is not None and cancelled():
            self.wrapper.rollback()  # which also drops the `on_commit` hooks
            raise CancelledError("not committed: the job was cancelled")
        self.if_held(lambda conn: conn.commit())

    def rollback(self) -> None:
        self._require_open()
        self.if_held(lambda conn: conn.rollback())

    def close(self) -> None:
        if self.mark[0]:
            with self._lock:
                self.closed = True
                if self._lease is not None and not (self._spares_cursors and self._uses):
                    self._give_back()
                elif self._lease is None and self.conn is not None:  # as `abandon` left it
                    self.pool.manager.disconnect(self.conn)

    def leave_thread(self, close: Callable[[], object]) -> None:
        """Call the wrapper's `close`. Another thread may go on with an `iterator()`."""
        self._spares_cursors = self.autocommit
        close()

    def abandon(self) -> None:
        """Free the place of one that was never closed, and spare what the application has of it."""
        with self._lock:
            if self._exposed and self._lease is not None:
                self.closed, conn = True, self._lease.take()
                self._give_back()  # The lease has ended, so this only forgets it.
                self.conn = conn
            else:
                self.close()

    def _require_open(self) -> None:
        if self.closed or not self.mark[0]:
            raise self.wrapper.Database.InterfaceError(
                "the connection is closed, as it is when its request ends: get another cursor"
            )

    def _borrow(self) -> None:
        if self.closed:
            self._require_open()
        while self._lease is None:
            try:
                self._lease = self.pool.borrow(self.checked)
            except PoolClosed as error:
                if (successor := self.wrapper._database_pool()) in (None, self.pool):
                    raise self.pool.refusal(error) from error
                self.pool = successor  # `close_pool()` has replaced it.
        conn = self.conn = self.on_connection.connection = self._lease.conn
        for name in self.settings:
            setattr(conn, name, self.settings[name])
        if not self.autocommit:
            self._apply_autocommit(conn, False)

    def _set_autocommit(self, conn: Any, value: bool) -> None:
        self._apply_autocommit(conn, value)
        self.autocommit = value

    def _count_use(self, conn: Any, change: int) -> None:
        self._uses += change

    def _expose(self, conn: Any) -> None:
        self._exposed = True
        self._pin("use of connection.connection")

    def _note_failure(self, lease: Lease[Any], error: BaseException) -> None:
        if isinstance(error, Exception):
            report_error(lease, error)
        if not self.pool.manager.survives(self.conn, error):
            if self._kept_in is None and self.autocommit and not self._pinned:
                self._give_back()
            else:  # What was lost with it must not go unnoticed on another.
                self._pinned = True

    def _keep(self) -> None:
        if not self._pinned and self.pool.session(self.conn).changed:
            self._pin("a change to the session")
        if self._kept_in is None:
            self._kept_in = _this_thread.state.add(self)

    def _pin(self, reason: str) -> None:
        if not self._pinned and self._lease is not None:
            self._pinned = True
            pin(self._lease, reason)

    def _give_back(self) -> None:
        with self._returning:
            lease, self._lease, self.conn = self._lease, None, None
        if self._kept_in is not None:
            self._kept_in.discard(self)
            self._kept_in = None
        lease.release()

    @abstractmethod
    def _apply_autocommit(self, conn: Any, value: bool) -> None: ...

    @abstractmethod
    def _is_busy(self, conn: Any) -> bool:
        """Whether it has a changed session, a transaction open, or results still to be read."""


class _ThreadState:
    """Returns a thread's connections when it ends, which Django does only after a request."""

    def __init__(self) -> None:
        self._keeping: set[Borrower] = set()  # Its own lock guards each single step.
        self._mark = process_mark()  # Replaced by the thread itself, if it forks.

    def add(self, borrower: Borrower) -> set[Borrower]:
        if not self._mark[0]:
            self._mark, self._keeping = process_mark(), set()
        self._keeping.add(borrower)
        return self._keeping

    def borrowers(self) -> list[Borrower]:
        """Those that keep a connection for this thread alone."""
        keeping = [each for each in self._keeping.copy() if each.mark[0] and not each.closed]
        return [each for each in keeping if not each.wrapper.allow_thread_sharing]

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        # A forked child collects the state of its parent's other threads, whose locks may be held.
        if self._mark[0] and not is_finalizing():
            for borrower in self.borrowers():
                borrower.leave_thread(borrower.wrapper._let_go)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_this_thread = _ThisThread()


def close_on_this_thread() -> None:
    """Close the wrappers that hold a connection between statements, outside `atomic`."""
    for borrower in _this_thread.state.borrowers():
        if not borrower.wrapper.in_atomic_block:
            borrower.leave_thread(borrower.wrapper.close)
