"""What the managers share about dials: how long one may take, and which failures may pass."""

import os
import re
import ssl
from collections.abc import Mapping
from typing import Any

from .._dial_errors import is_full, is_refusal, sqlstate

CONNECT_TIMEOUT = 10
"""Seconds that our managers give a dial, unless the user has said."""

# Each driver has exception classes of its own, so they are known by name.
_DRIVER_ERRORS = {"DatabaseError", "OperationalError", "InterfaceError", "RedisError"}
_ASYNCPG_ERRORS = {"PostgresError", "TargetServerAttributeNotMatched", "ProtocolError"}
_REFUSALS = {
    *("ProgrammingError", "ClientConfigurationError", "DataError"),
    *("AuthenticationError", "AuthenticationWrongNumberOfArgsError", "NoPermissionError"),
}
_SETS_TIMEOUT = re.compile(r"(connect_timeout|service)\s*=")


def retryable(error: Exception) -> bool:
    """Say, for any driver, whether a dial failed for a reason that may pass, as a restart does.

    Any error of the network's or the driver's may, unless it is known to be a refusal.
    """
    error = getattr(error, "orig", None) or error  # SQLAlchemy wraps the driver's.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(cause := getattr(error, "original_exception", None), OSError):  # PyMySQL's
        return retryable(cause)
    if isinstance(error, ssl.SSLError):
        return "certificate" not in str(error).lower() and not isinstance(error, ValueError)
    if isinstance(error, OSError | EOFError):
        return not isinstance(error, PermissionError)
    if kinds & _REFUSALS and not (is_full(error) or sqlstate(error)):
        return False
    is_drivers = bool(kinds & (_DRIVER_ERRORS | _ASYNCPG_ERRORS) or sqlstate(error))
    is_local = type(error).__module__.startswith(("sqlite3", "pysqlite"))
    return is_drivers and not (is_local or is_refusal(error))


class RetriesOutages:
    """Put it before `Manager` or `AsyncManager` among the bases, and callers wait out a restart."""

    def retryable(self, error: Exception) -> bool:
        return retryable(error)


def libpq_timeout(conninfo: str, keywords: Mapping[str, Any]) -> dict[str, int]:
    """The keyword that limits a libpq dial; or none, if the user's settings may do that."""
    given = (
        any(keywords.get(name) is not None for name in ("connect_timeout", "service"))
        or any(os.environ.get(name) for name in ("PGCONNECT_TIMEOUT", "PGSERVICE"))
        or _SETS_TIMEOUT.search(conninfo)
    )
    return {} if given else {"connect_timeout": CONNECT_TIMEOUT}
