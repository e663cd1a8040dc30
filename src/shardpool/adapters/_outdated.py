"""The errors that a connection would go on giving for life, and that a new one would not."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._manager import Outdated
from ._dialing import sqlstate

RARELY = 60.0
"""Seconds between replacements for read-only errors that look intended, in case they are not."""

_LONGEST_CHAIN = 8

_READ_ONLY_STATE = "25006"
_POSTGRES_READ_ONLY = re.compile(r"cannot execute .* in a read-only transaction")
_SHARED = re.compile(
    # PostgreSQL: a standby; a change of schema under a prepared statement, or under a known type
    r"read-write mode during recovery"
    r"|cached plan must not change result type|cached statement plan is invalid"
    r"|cache lookup failed for type|type with OID \d+ does not exist"
    # MySQL: errors 1290, 1836, 1792 and 1615
    r"|running with the --(super-)?read-only|Running in read-only mode"
    r"|Cannot execute statement in a READ ONLY|needs to be re-prepared"
    # Redis: a master that is now a replica, and a server that now wants a password
    r"|write against a read only (replica|slave)|Link with MASTER is down"
    r"|force unblock from blocking operation|^Authentication required"
)
_SHARED_KINDS = {"OutdatedSchemaCacheError", "InvalidCachedStatementError"}  # asyncpg's
_SQLITE_FILE_MOVED = 1032
# The driver and the server disagree on what is prepared.
_ALONE = re.compile(r'prepared statement "(_pg3_|__asyncpg_)\w+" (does not exist|already exists)')


class OutdatedErrors:
    """A manager's `outdated`, for any driver. Tell it of each new connection, once configured."""

    def __init__(self) -> None:
        # Each is replaced whole by any thread, and a race costs at most one more replacement.
        self._has_written = False
        self._tolerated_since: float | None = None

    def opened(self, conn: object) -> None:
        if not self._has_written and _is_read_only(conn) is False:
            self._has_written = True

    def __call__(self, conn: object, error: Exception) -> Outdated:
        for each in _chain(error):
            text = str(each).partition("\n")[0]  # later lines quote the query, and its data
            if sqlstate(each) == _READ_ONLY_STATE or _POSTGRES_READ_ONLY.search(text):
                return "all" if self._was_demoted(conn) or self._is_time_to_try() else None
            moved = getattr(each, "sqlite_errorcode", None) == _SQLITE_FILE_MOVED
            if moved or type(each).__name__ in _SHARED_KINDS or _SHARED.search(text):
                return "all"
            if _ALONE.search(text):
                return "connection"
        return None

    def _was_demoted(self, conn: object) -> bool:
        """Not if only the borrower's transaction is read-only, or the pool always was."""
        read_only = _is_read_only(conn)
        return read_only is None or (read_only and self._has_written)

    def _is_time_to_try(self) -> bool:
        since, moment = self._tolerated_since, time.monotonic()
        if due := since is None or moment - since >= RARELY:
            self._tolerated_since = moment
        return due and since is not None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """A framework may have raised an error of its own in place of the driver's."""
    for _ in range(_LONGEST_CHAIN):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _is_read_only(conn: object) -> bool | None:
    """What PostgreSQL has reported of the session, as it does from version 14. Sends nothing."""
    values = [_reported(conn, name) for name in ("default_transaction_read_only", "in_hot_standby")]
    return None if None in values else "on" in values


def _reported(conn: Any, name: str) -> object:
    with suppress(Exception):
        if hasattr(conn, "get_settings"):  # asyncpg
            return getattr(conn.get_settings(), name)
        if hasattr(conn, "parameter_statuses"):  # pg8000
            return conn.parameter_statuses[name]
        return conn.info.parameter_status(name)  # psycopg 2 and 3
    return None
