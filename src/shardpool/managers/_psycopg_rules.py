"""What state a psycopg connection is in. Nothing here waits, so both managers can call it."""

from collections.abc import Iterator
from typing import Any

from psycopg import AsyncConnection, Connection, OperationalError, ProgrammingError
from psycopg.errors import Diagnostic, error_from_result
from psycopg.pq import ExecStatus, TransactionStatus

_AnyConnection = Connection[Any] | AsyncConnection[Any]

_BETWEEN_COMMANDS = TransactionStatus.IDLE, TransactionStatus.INTRANS, TransactionStatus.INERROR
_MOST_READS = 64  # For one checkout, which a flood of notifications must not hold up.


def read_notifications(conn: Any) -> bool:
    """Read what an idle connection has received, and say whether notifications explain it.

    Raises if the server has closed, or has sent the notice that comes just before it does.
    """
    notices: list[str] = []

    def note(notice: Diagnostic) -> None:
        notices.append(str(notice.message_primary))

    conn.add_notice_handler(note)
    try:
        for _ in range(_MOST_READS):
            conn.pgconn.consume_input()
            if not conn._pool.readable(0):
                break
        notified = deliver_notifications(conn)
    finally:
        conn.remove_notice_handler(note)
    if notices or conn.closed:
        raise OperationalError(notices[0] if notices else "the connection is lost")
    return notified


def deliver_notifications(conn: _AnyConnection) -> bool:
    """Pass what libpq has queued to psycopg's handlers or backlog. Say whether there was any."""
    pgconn, notified = conn.pgconn, False
    while notification := pgconn.notifies():
        notified = True
        if pgconn.notify_handler:
            pgconn.notify_handler(notification)
    return notified


def ping(conn: _AnyConnection) -> Iterator[None]:
    """Run an empty query, which begins no transaction. Yields to wait until input arrives.

    `conn.execute` has no deadline, and when cancelled it dials the server to say so.
    """
    pgconn = conn.pgconn
    pgconn.send_query(b"")
    while True:
        while pgconn.is_busy():
            yield
            pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            break
        if result.status != ExecStatus.EMPTY_QUERY:
            raise error_from_result(result)
    deliver_notifications(conn)


def at_rest(conn: _AnyConnection) -> bool:
    """Say whether the connection is open, with no command, stream or pipeline under way."""
    return (
        conn.pgconn.transaction_status in _BETWEEN_COMMANDS
        and not conn.lock.locked()
        and not conn._pipeline
    )


def require_at_rest(conn: _AnyConnection) -> None:
    # A generator left suspended holds the connection's lock: commit or rollback would hang on it.
    if conn.closed:
        raise OperationalError("the connection is closed")
    if not at_rest(conn):
        raise ProgrammingError(
            "the connection is still in a query, stream(), copy(), notifies() or pipeline(): "
            "finish or close that before the lease ends"
        )


def needs_commit(conn: _AnyConnection) -> bool:
    """As with psycopg's own `with`, a connection that was closed inside the block is no error."""
    if conn.closed:
        return False
    require_at_rest(conn)
    # A failed transaction can only roll back. `reset` does that, and first reads why it failed.
    return can_commit(conn) or bool(conn._num_transactions or conn._tpc)


def can_commit(conn: _AnyConnection) -> bool:
    """False where a commit would save nothing, and yet raise nothing."""
    return not conn.closed and conn.pgconn.transaction_status != TransactionStatus.INERROR
