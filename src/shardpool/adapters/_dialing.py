"""What the managers share about dials: how long one may take, and which failures may pass."""

import errno
import os
import re
import socket
import ssl
from collections.abc import Mapping
from typing import Any

CONNECT_TIMEOUT = 10.0
"""Seconds that our managers give a dial, unless the user has said."""

_NETWORK_ERRORS = {
    errno.ENOENT,  # a Unix socket's file goes with its server
    errno.EADDRNOTAVAIL,
    errno.EAGAIN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
}
# Each driver has exception classes of its own, so they are known by name.
_DRIVER_ERRORS = {"OperationalError", "InterfaceError", "ConnectionError", "TimeoutError"}
_PASSING_STATES = "08", "53", "57"  # SQLSTATE: the connection, resources, a shutdown or start
_PASSING_MYSQL_CODES = {
    *(1040, 1135, 1203, 1226),  # too many connections or threads, for the server or the user
    *(1047, 1053, 1927, 3032),  # a Galera node that is not ready, a shutdown, a kill, offline mode
    *(1158, 1159, 1160, 1161, 2002, 2003, 2006, 2013),  # the network
}
_REFUSED_LOGIN = re.compile(
    r"authenticat|password|pg_hba\.conf|not permitted to log in|permission denied|access denied"
    r"|does not exist|unknown database|no such (user|database)|certificate"
    r"|invalid .*(value|option|port)|unrecognized configuration|does not support ssl",
    re.IGNORECASE,
)
_NAMES = re.compile(r'"[^"]*"|\'[^\']*\'|(?<=connecting to )\S+')
_SETS_TIMEOUT = re.compile(r"(connect_timeout|service)\s*=")


def retryable(error: Exception) -> bool:
    """Say, for any driver, whether a dial failed for a reason that may pass, as a restart does.

    A refused login is not one. libpq gives no code for it, so its text is read.
    """
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    if isinstance(error, ConnectionError | TimeoutError | EOFError | socket.gaierror):
        return True
    if isinstance(error, OSError):  # asyncio joins the errors of several addresses, with no number
        return error.errno in _NETWORK_ERRORS or str(error).startswith("Multiple exceptions")
    if type(error).__module__ == "pymysql.err":  # Its SQLSTATE for a full account is 42000.
        if isinstance(cause := getattr(error, "original_exception", None), OSError):
            return retryable(cause)
        return bool(error.args) and error.args[0] in _PASSING_MYSQL_CODES
    if (state := sqlstate(error)) is not None:
        return state.startswith(_PASSING_STATES) and not _refuses_login(error)
    if "TargetServerAttributeNotMatched" in kinds:  # asyncpg, while no server is the primary
        return True
    local = type(error).__module__.startswith(("sqlite3", "pysqlite"))
    refused = "AuthenticationError" in kinds or _refuses_login(error)
    return bool(kinds & _DRIVER_ERRORS) and not (local or refused)


def libpq_timeout(conninfo: str, keywords: Mapping[str, Any]) -> dict[str, int]:
    """The keyword that limits a libpq dial; or none, if the user's settings may do that."""
    given = (
        any(keywords.get(name) is not None for name in ("connect_timeout", "service"))
        or any(os.environ.get(name) for name in ("PGCONNECT_TIMEOUT", "PGSERVICE"))
        or _SETS_TIMEOUT.search(conninfo)
    )
    return {} if given else {"connect_timeout": int(CONNECT_TIMEOUT)}


def sqlstate(error: BaseException) -> str | None:
    """The code of a PostgreSQL error, from psycopg 2 or 3, asyncpg or pg8000."""
    fields = error.args[0] if error.args and isinstance(error.args[0], dict) else {}
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or fields.get("C")
    return code if isinstance(code, str) else None


def _refuses_login(error: Exception) -> bool:
    """Names are left out, as a host may be called anything."""
    return any(_REFUSED_LOGIN.search(_NAMES.sub("", str(part))) for part in error.args)
