"""The check at checkout. The borrower runs it, with the events of `pool_pre_ping`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Dialect, exc
from sqlalchemy.pool import Pool

from shardpool import Meta
from shardpool.integrations._sqlalchemy_record import Record

CheckConnection = Callable[[Any, Meta, Callable[[Any], object], float], None]
"""`adapters.check_connection`, or its like for an async driver."""


def has_server(pool: Pool) -> bool:
    """Whether connections are known to cross a network. Others may insist on a single thread."""
    dialect = pool._dialect
    return isinstance(dialect, Dialect) and dialect.name != "sqlite"


def check(pool: Pool, record: Record, meta: Meta, ping_after: float, how: CheckConnection) -> None:
    """Close the record's connection and raise, unless it is fit to hand out."""
    # SQLAlchemy would reconnect such a record itself, on the caller's thread with no deadline.
    too_old = 0 < pool._recycle < time.time() - record.starttime
    if too_old or record._is_hard_or_soft_invalidated():
        reason = "exceeded timeout" if too_old else "was invalidated"
        pool.logger.info("Connection %r %s; recycling", record.dbapi_connection, reason)
        record.close()
        raise exc.DisconnectionError(f"the connection {reason}")
    conn = record.dbapi_connection
    try:
        if not has_server(pool):
            if meta.idle_for >= ping_after and not pool._pre_ping:
                _check_file(pool, record)
        elif pool._pre_ping:
            pool.logger.debug("Pool pre-ping on connection %s", conn)
            how(conn, meta, partial(_ping, pool._dialect), 0)
            record.fresh = True  # so that SQLAlchemy does not ping it again
        else:
            how(conn, meta, partial(_ping_cleanly, pool._dialect), ping_after)
    except Exception as error:
        if isinstance(error, exc.DisconnectionError):
            if error.invalidate_pool and pool._invalidate_time < record.starttime:
                pool._invalidate_time = time.time()
        elif pool._pre_ping and not isinstance(error, TimeoutError):
            record.ping_error = error
            return
        record.invalidate(error)
        raise


def _check_file(pool: Pool, record: Record) -> None:
    """Reject only a closed connection: its replacement may be another, empty database."""
    dialect = pool._dialect
    if isinstance(dialect, Dialect):  # A pool with no engine has no way to ping.
        try:
            _ping(dialect, record.dbapi_connection)
        except dialect.loaded_dbapi.Error:
            return


def _ping(dialect: Any, conn: Any) -> None:
    # In the first releases of 2.0, `do_ping` itself fires `handle_error`.
    if not getattr(dialect, "_do_ping_w_event", dialect.do_ping)(conn):
        raise exc.InvalidatePoolError()


def _ping_cleanly(dialect: Any, conn: Any) -> None:
    _ping(dialect, conn)
    dialect.do_rollback(conn)  # With some drivers the ping begins a transaction.
