"""A PyMySQL connection that knows what state it is in, so that a return need not ask the server.

PyMySQL keeps the server's status flags only from replies that have neither rows nor an error. After
a `select` they deny that a transaction is open, while its snapshot and its locks are held.
"""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

import pymysql
from pymysql import Error, OperationalError, ProgrammingError
from pymysql.constants import CR, ER, SERVER_STATUS

_Driver: Any = pymysql.connections.Connection  # Its stubs leave out the fields that are read here.


def _command(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that talks to the server, and record how that ended."""

    @wraps(method)
    def recorded(conn: "Connection", /, *args: Any, **kwargs: Any) -> Any:
        conn._unfinished += 1
        try:
            result = method(conn, *args, **kwargs)
        except Error as error:
            conn._record(error)
            raise
        conn._unfinished -= 1
        return result

    return recorded


class Connection(_Driver):  # type: ignore[misc]
    """Only the connection's holder reads or writes its fields."""

    baseline: Any = None
    """What a return restores. It is set for as long as the connection belongs to a pool."""
    caught: Error | None = None
    """A copy of the latest error from the server, until the return reads it."""
    deadlocked = False
    """Whether the server has rolled back a transaction that the holder has not yet ended."""

    _read_timeout: float | None
    _write_timeout: float | None
    _unfinished = 0  # Commands whose reply may be unread: one under way, or any that was cut short.
    _queried = _failed = False  # Since a transaction last ended.

    def __exit__(self, *exc_info: object) -> None:
        if self.baseline is None:
            self.close()

    def connect(self, sock: Any = None) -> None:
        if self.baseline is not None:  # It would lose its transaction, and what `configure` did.
            raise OperationalError(
                CR.CR_SERVER_GONE_ERROR, "a pooled connection does not reconnect: acquire another"
            )
        # PyMySQL's `connect_timeout` ends before the greeting, for which it would wait for ever.
        usual = self._read_timeout, self._write_timeout
        self._read_timeout, self._write_timeout = (each or self.connect_timeout for each in usual)
        try:
            super().connect(sock)
        finally:
            self._read_timeout, self._write_timeout = usual

    next_result = _command(_Driver.next_result)
    autocommit = _command(_Driver.autocommit)
    ping = _command(_Driver.ping)
    select_db = _command(_Driver.select_db)
    set_character_set = _command(_Driver.set_character_set)
    show_warnings = _command(_Driver.show_warnings)

    @_command
    def query(self, sql: str | bytes, unbuffered: bool = False) -> Any:
        self._queried = True
        return super().query(sql, unbuffered)

    @_command
    def begin(self) -> None:
        super().begin()
        self.deadlocked = False

    @_command
    def commit(self) -> None:
        super().commit()
        self._queried = self._failed = self.deadlocked = False

    @_command
    def rollback(self) -> None:
        super().rollback()
        self._queried = self._failed = self.deadlocked = False

    @_command
    def _reset_session(self) -> None:
        self._execute_command(0x1F, b"")  # COM_RESET_CONNECTION, which PyMySQL has no method for
        self._read_ok_packet()

    def _record(self, error: Error) -> None:
        code = error.args[0] if error.args else None
        if code != CR.CR_COMMANDS_OUT_OF_SYNC:
            self._unfinished -= 1
        if code == ER.LOCK_DEADLOCK and (self._has_begun() or not self.get_autocommit()):
            self.deadlocked = True
        self._failed = True
        self.caught = copy(error)  # which leaves out the borrower's frames

    def _has_begun(self) -> bool:
        return bool(self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)


def maybe_in_transaction(conn: Connection) -> bool:
    """False only where it is certain. A procedure can begin one and then fail, or go unread."""
    return bool(
        conn._has_begun()
        or conn._failed
        or (conn._queried and not conn.get_autocommit())
        or (conn._result is not None and conn._result.has_next)
    )


def at_rest(conn: Connection) -> bool:
    """Say whether the connection is open, with no reply cut short and no rows still to come."""
    streaming = conn._result is not None and conn._result.unbuffered_active
    return conn.open and not (conn._unfinished or streaming)


def require_at_rest(conn: Connection) -> None:
    if not conn.open:
        raise OperationalError(CR.CR_SERVER_GONE_ERROR, "the connection is closed")
    if not at_rest(conn):
        raise ProgrammingError(
            CR.CR_COMMANDS_OUT_OF_SYNC,
            "the connection has a reply that was not read to its end: close any SSCursor before "
            "the lease ends, and let an exception that interrupts a query leave the block",
        )


def commit(conn: Connection) -> None:
    """Commit, unless there is certainly nothing to."""
    require_at_rest(conn)
    if maybe_in_transaction(conn):
        conn.commit()
