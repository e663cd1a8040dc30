"""The errors that a pool raises on its own account. What a dial raises is never wrapped."""

import os
import re
from errno import errorcode


class PoolError(Exception):
    """The base of a pool's own errors. Raised itself by a lease that is used after its end."""


class PoolTimeout(PoolError, TimeoutError):
    """No connection came in time. Also a `TimeoutError`; the last dial error is its cause."""


class PoolClosed(PoolError):
    """The pool was closed before or during the call."""


class TooManyWaiters(PoolError):
    """The call would have had to queue, and `max_waiters` callers already do."""


# Messages of Python, PostgreSQL, MySQL and SQLite that quote only names, never values.
_NAME = r"""["'`]?[\w.$<>]+["'`]?"""
_ONLY_NAMES = re.compile(
    rf"""name {_NAME} is not defined
    |(?:{_NAME} object|module {_NAME}|type object {_NAME}) has no attribute {_NAME}
    |{_NAME}\(\) (?:takes \d+ positional arguments? but \d+ (?:was|were) given
    |missing \d+ required \S+ arguments?|got an unexpected keyword argument {_NAME})
    |(?:relation|table|column|schema|type|cursor|prepared statement) {_NAME} does not exist
    |permission denied for \w+ {_NAME}
    |unrecognized configuration parameter {_NAME}
    |[A-Z ]+ cannot run inside a transaction block
    |current transaction is aborted|server closed the connection|the connection is \w+
    |(?:canceling statement|terminating connection) due to [a-z -]+
    |Table {_NAME} doesn't exist|Unknown (?:column|system variable) {_NAME}
    |no such (?:table|column|function): {_NAME}|database is locked
    |syntax error""".replace("\n    ", "")
)


def safe_text(error: BaseException) -> str | None:
    """What went wrong, as far as that can be logged. Any other text might hold a password."""
    if isinstance(error, PoolError):
        return str(error)
    if type(error).__module__ == "builtins" and (number := getattr(error, "errno", 0)) in errorcode:
        return os.strerror(number)
    texts = [each for each in error.args if isinstance(each, str)]
    if known := next(filter(None, map(_ONLY_NAMES.match, texts)), None):
        return known[0]
    return None if (code := getattr(error, "sqlstate", None)) is None else f"SQLSTATE {code}"
