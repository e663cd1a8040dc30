"""The errors that a connection would go on giving for life, and that a new one would not."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._dial_errors import sqlstate
from .._manager import Outdated

RARELY = 60.0
"""Seconds between replacements for read-only errors that look intended, in case they are not."""

_LONGEST_CHAIN = 8

# PostgreSQL's errors are known by their code and, where that is a general one, by their routine.
_READ_ONLY_STATE = "25006"
_SHARED_ROUTINES = {("0A000", "RevalidateCachedQuery"), ("0A000", "call_bool_check_hook")}
_UNDEFINED_OBJECT, _PREPARED_STATES = "42704", ("26000", "42P05")
_DRIVERS_STATEMENT = re.compile(r"_pg3_\d|__asyncpg_")
# Where there is only a message, it is matched from its start, as a user's data can follow.
_READ_ONLY = re.compile(r"cannot execute .* in a read-only transaction")
_SHARED = re.compile(  # a standby; a change of schema under a prepared statement, or a known type
    r"cannot set transaction read-write mode during recovery"
    r"|cached plan must not change result type"
    r"|cache lookup failed for type|type with OID \d+ does not exist"
)
# The driver and the server disagree on what is prepared.
_ALONE = re.compile(r'prepared statement "(_pg3_|__asyncpg_)\w+" (does not exist|already exists)')
_ASYNCPG_KINDS = {"OutdatedSchemaCacheError", "InvalidCachedStatementError"}
# Redis's: a master that is now a replica, a server that now wants a password or is reloading.
_REDIS_KINDS = {"ReadOnlyError", "MasterDownError", "AuthenticationError", "BusyLoadingError"}
_MYSQL_CODES = 1615, 1792, 1836  # prepare it again; a read-only transaction, and server
_MYSQL_OPTION_FORBIDS = 1290
_SQLITE_FILE_MOVED = 1032


class Spent(Exception):
    """For a manager's `reset`: nothing has gone wrong, but the connection cannot be lent again."""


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
        if isinstance(error, Spent):
            return "connection"
        for each in _chain(error):
            kinds = {kind.__name__ for kind in type(each).__mro__}
            text = _message(each) if "DatabaseError" in kinds or sqlstate(each) else ""
            if (state := sqlstate(each)) == _READ_ONLY_STATE or _READ_ONLY.match(text):
                return "all" if self._was_demoted(conn) or self._is_time_to_try() else None
            if _SHARED.match(text) or kinds & _ASYNCPG_KINDS or _is_anothers(each, kinds):
                return "all"
            if state and (state, _routine(each)) in _SHARED_ROUTINES:
                return "all"
            if state == _UNDEFINED_OBJECT and "OID" in text:
                return "all"
            if _ALONE.match(text) or (
                state in _PREPARED_STATES and _DRIVERS_STATEMENT.search(text)
            ):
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


def _message(error: BaseException) -> str:
    """What PostgreSQL said, from any of its drivers."""
    first = error.args[0] if error.args else ""
    return str(first.get("M") if isinstance(first, dict) else first).removeprefix("ERROR:").lstrip()


def _routine(error: Any) -> object:
    """The function of the server's that raised it."""
    if error.args and isinstance(error.args[0], dict):  # pg8000
        return error.args[0].get("R")
    if hasattr(error, "diag"):  # psycopg 2 and 3
        return error.diag.source_function
    return getattr(error, "server_source_function", None)


def _is_anothers(error: BaseException, kinds: set[str]) -> bool:
    """Whether it is an out-of-date error of Redis, SQLite or MySQL."""
    if "RedisError" in kinds:
        return bool(kinds & _REDIS_KINDS) or "UNBLOCKED force unblock" in str(error)
    if getattr(error, "sqlite_errorcode", None) == _SQLITE_FILE_MOVED:
        return True
    code = error.args[0] if "DatabaseError" in kinds and error.args else None
    return code in _MYSQL_CODES or (code == _MYSQL_OPTION_FORBIDS and "read-only" in str(error))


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
