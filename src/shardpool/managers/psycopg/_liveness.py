"""What state a psycopg connection is in, and how it ends. Both managers call these."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from psycopg import AsyncConnection, Connection, Error, OperationalError, ProgrammingError
from psycopg.errors import Diagnostic, error_from_result
from psycopg.pq import ExecStatus, TransactionStatus

from shardpool.adapters import Steps
from shardpool.managers.psycopg._connection import disown, pgconn_of

_AnyConnection = Connection[Any] | AsyncConnection[Any]

_BETWEEN_COMMANDS = TransactionStatus.IDLE, TransactionStatus.INTRANS, TransactionStatus.INERROR
_SOUND = int(TransactionStatus.IDLE), int(TransactionStatus.INTRANS)
_MOST_READS = 64  # For one checkout, which a flood of notifications must not hold up.
_CANCEL_TIMEOUT = 2.0
_PAUSES = [0.01] * 20  # for a thread to leave the connection, once its query is cancelled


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
            pgconn_of(conn).consume_input()
            if not conn._tracker.readable(0):
                break
        notified = deliver_notifications(conn)
    finally:
        conn.remove_notice_handler(note)
    if notices or conn.closed:
        raise OperationalError(notices[0] if notices else "the connection is lost")
    return notified


def deliver_notifications(conn: _AnyConnection) -> bool:
    """Pass what libpq has queued to psycopg's handlers or backlog. Say whether there was any."""
    pgconn, notified = pgconn_of(conn), False
    while notification := pgconn.notifies():
        notified = True
        if pgconn.notify_handler:
            pgconn.notify_handler(notification)
    return notified


def ping(conn: _AnyConnection) -> Iterator[None]:
    """Run an empty query, which begins no transaction. Yields to wait until input arrives.

    `conn.execute` has no deadline, and when cancelled it dials the server to say so.
    """
    pgconn = pgconn_of(conn)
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


async def await_input(descriptor: int, timeout: float) -> bool:
    """It is watched only meanwhile, as a read that fails closes the descriptor."""
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, arrived.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await arrived.wait()
    finally:
        loop.remove_reader(descriptor)
    return arrived.is_set()


def at_rest(conn: _AnyConnection) -> bool:
    """Say whether the connection is open, with no command, stream or pipeline under way."""
    return (
        pgconn_of(conn).transaction_status in _BETWEEN_COMMANDS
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


def needs_commit(conn: Any) -> bool:
    """Raises if the block has lost writes, or is still at work."""
    tracker, in_use = conn._tracker, conn.lock.locked()
    status = (pgconn := tracker.pgconn).transaction_status
    if not in_use and status in _SOUND and tracker.session.lost is None and not conn._pipeline:
        return bool(status)
    if not in_use:
        tracker.note_unseen_loss(pgconn)
    tracker.session.require_nothing_lost()
    if conn.closed or not (status or in_use):
        return False
    require_at_rest(conn)
    # A failed transaction can only roll back. `reset` does that, and first reads why it failed.
    return status != TransactionStatus.INERROR or bool(conn._num_transactions or conn._tpc)


def cancel(conn: Any) -> Steps[None]:
    if not conn.closed and pgconn_of(conn).transaction_status == TransactionStatus.ACTIVE:
        yield conn.cancel_safe(timeout=_CANCEL_TIMEOUT)


def close(conn: Any, sleep: Callable[[float], object]) -> Steps[None]:
    """libpq frees a connection as it closes it, which would crash a thread that is still using it.

    So one that stays busy is only cut off, and is freed with the last reference to it.
    """
    if conn.lock.locked():
        with suppress(Error):
            yield from cancel(conn)
        for pause in _PAUSES:
            if conn.lock.locked():
                yield sleep(pause)
    if not conn.lock.locked():
        disown(conn)
        yield conn.close()
        return
    with suppress(Error, OSError), socket.socket(fileno=socket.dup(conn.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
