"""What the pool needs of a dialect: a limit on its dials, and sight of its borrowers' errors."""

from typing import Any

from sqlalchemy import Dialect, event
from sqlalchemy.engine import ExceptionContext

from shardpool import adapters

_LIBPQ_DRIVERS = "psycopg", "psycopg2", "psycopg2cffi"


def listen_to(dialect: object) -> None:
    """Called for each pool of an engine. Only the first call does anything."""
    if isinstance(dialect, Dialect) and not event.contains(dialect, "handle_error", _report):
        event.listen(dialect, "handle_error", _report)
        if dialect.driver in (*_LIBPQ_DRIVERS, "asyncpg"):
            event.listen(dialect, "do_connect", _limit_dial)


def _limit_dial(dialect: Dialect, record: object, args: Any, keywords: dict[str, Any]) -> None:
    if "async_creator_fn" in keywords:  # The user's own function may take no such keyword.
        return
    if dialect.driver in _LIBPQ_DRIVERS:
        conninfo = " ".join(map(str, [*args, keywords.get("dsn"), keywords.get("conninfo")]))
        keywords.update(adapters.libpq_timeout(conninfo, keywords))
    else:
        keywords.setdefault("timeout", adapters.CONNECT_TIMEOUT)


def _report(context: ExceptionContext) -> None:
    proxy = getattr(context.connection, "_dbapi_connection", None)
    lease = getattr(getattr(proxy, "_connection_record", None), "lease", None)
    if lease is not None and not context.is_disconnect:
        adapters.report_error(lease, context.original_exception)
