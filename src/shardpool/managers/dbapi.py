"""Connections of any PEP 249 driver, for a `Pool`.

A block that ends cleanly is committed. Every return rolls back, and puts autocommit and the
isolation level back as `connect` left them, so the next borrower starts clean. Where the driver
shows its socket, a checkout sees that the server has closed it, and keeps to its deadline.
"""

from collections.abc import Callable
from contextlib import closing
from traceback import walk_tb
from typing import Any, ClassVar, Protocol, TypeVar

from shardpool import Manager, Meta, adapters

__all__ = ["DBAPI"]


class _Connection(Protocol):
    def cursor(self) -> Any: ...
    def commit(self) -> object: ...
    def close(self) -> object: ...


_C = TypeVar("_C", bound=_Connection)
_Settings = dict[str, object]
_ABSENT = object()
_FAILED_TRANSACTION = 3  # libpq's PQTRANS_INERROR


class DBAPI(Manager[_C]):
    """Pools what `connect` returns.

    Args:
        connect: Opens a connection, and configures each one alike. It is called with no arguments.
        ping: The statement that proves a connection alive.
        ping_after: A connection idle for this long is pinged at checkout, as is one on whose socket
            something has arrived. 0 pings always, and None only for that second reason.
        thread_bound: True if the driver ties a connection to the thread that opened it.
    """

    # The first two are optional in PEP 249. It leaves the rest to each driver.
    _SETTINGS: ClassVar[tuple[str, ...]] = (
        "errorhandler",
        "autocommit",
        "isolation_level",
        "readonly",
        "read_only",
        "deferrable",
    )

    def __init__(
        self,
        connect: Callable[[], _C],
        *,
        ping: str = "SELECT 1",
        ping_after: adapters.Duration | None = 1.0,
        thread_bound: bool = False,
    ) -> None:
        is_connection = hasattr(type(connect), "cursor")  # sqlite3's are callable too.
        if is_connection or not callable(connect):
            raise TypeError(
                "connect must be a function that opens a connection, such as "
                f"`lambda: driver.connect(...)`, not {type(connect).__name__}"
            )
        if not isinstance(ping, str):
            raise TypeError(f'ping must be a statement like "SELECT 1", not {type(ping).__name__}')
        self._connect = adapters.callback("connect", connect)
        self._ping_statement = ping
        self._ping_after = adapters.ping_threshold(ping_after)
        self.thread_bound = adapters.flag("thread_bound", thread_bound)
        # How `connect` left each open connection, by its id. Only whoever opens or closes one adds
        # or removes its entry, and the dict's own lock guards those single steps.
        self._defaults = adapters.PerProcess(dict[int, _Settings])
        # For a connection that a subclass has wrapped. Each dial replaces it whole.
        self._latest_defaults: _Settings = {}
        self._outdated = adapters.OutdatedErrors()

    def connect(self) -> _C:
        conn = self._connect()
        try:
            conn.commit()  # Or the first rollback would undo what `connect` set up.
            found = [(name, _setting(conn, name)) for name in self._SETTINGS]
        except BaseException:
            conn.close()
            raise
        defaults = {name: value for name, value in found if value is not _ABSENT}
        self._latest_defaults = self._defaults()[id(conn)] = defaults
        self._outdated.opened(conn)
        return conn

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def outdated(self, conn: _C, error: Exception) -> adapters.Outdated:
        return self._outdated(conn, error)

    def recycle(self, conn: _C, meta: Meta) -> None:
        adapters.check_connection(conn, meta, self._ping, self._ping_after)

    def _ping(self, conn: _C) -> None:
        with closing(conn.cursor()) as cursor:
            cursor.execute(self._ping_statement)
            if cursor.description:
                cursor.fetchall()
        _roll_back(conn)

    def commit(self, conn: _C) -> None:
        _restore_errorhandler(conn, self._defaults_of(conn))
        _end_transaction(conn, "commit")

    def can_commit(self, conn: _C) -> bool:
        """False in a failed transaction of psycopg 2 or 3, which a commit silently rolls back."""
        status = _optional(_optional(conn, "info"), "transaction_status")
        return not (isinstance(status, int) and status == _FAILED_TRANSACTION)

    def reset(self, conn: _C) -> None:
        defaults = self._defaults_of(conn)
        _restore_errorhandler(conn, defaults)
        _roll_back(conn)  # First, for some drivers commit when a setting changes.
        for name, default in defaults.items():
            if _setting(conn, name) != default:
                _restore(conn, name, default)
                _roll_back(conn)  # Others have begun a transaction by now.

    def _defaults_of(self, conn: _C) -> _Settings:
        return self._defaults().get(id(conn), self._latest_defaults)

    def socket_of(self, conn: _C) -> int | None:
        return adapters.socket_of(conn)

    def disown(self, conn: _C) -> None:
        self._defaults().pop(id(conn), None)

    def disconnect(self, conn: _C) -> None:
        self._defaults().pop(id(conn), None)
        with adapters.closing_fully(conn):
            conn.close()

    def survives(self, conn: _C, error: Exception) -> bool:
        """True unless the driver reports a fault in the connection, or was itself interrupted."""
        kinds = _kinds(error)
        if kinds & {"InterfaceError", "OperationalError"}:
            return False
        if "DatabaseError" in kinds:
            return True
        driver = _package(type(conn).__module__)
        frames = walk_tb(error.__traceback__)
        return all(_package(frame.f_globals.get("__name__", "")) != driver for frame, _ in frames)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _kinds(error: Exception) -> set[str]:
    """Each driver has exception classes of its own, and PEP 249 gives only their names."""
    return {kind.__name__ for kind in type(error).__mro__}


def _is_unsupported(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "NotSupportedError" in _kinds(error)


def _optional(holder: object, name: str) -> Any:
    """Read what a driver may leave out, or may refuse when it is read."""
    try:
        return getattr(holder, name, _ABSENT)
    except Exception as error:
        if _is_unsupported(error):
            return _ABSENT
        raise


def _roll_back(conn: Any) -> None:
    """Roll back, unless the database has no transactions."""
    try:
        if hasattr(conn, "rollback"):
            _end_transaction(conn, "rollback")
    except Exception as error:
        if not _is_unsupported(error) or _in_transaction(conn):
            raise


def _end_transaction(conn: Any, verb: str) -> None:
    # In autocommit mode, sqlite3 and psycopg2 ignore commit() and rollback() even after a BEGIN.
    if _optional(conn, "autocommit") is True and _in_transaction(conn):
        with closing(conn.cursor()) as cursor:
            cursor.execute(verb)
    else:
        getattr(conn, verb)()


def _in_transaction(conn: Any) -> bool:
    if callable(status := _optional(conn, "get_transaction_status")):
        return bool(status())
    return _optional(conn, "in_transaction") is True


def _restore_errorhandler(conn: Any, defaults: _Settings) -> None:
    """A borrower's handler could swallow the error of a commit or a rollback."""
    if "errorhandler" in defaults and conn.errorhandler != defaults["errorhandler"]:
        conn.errorhandler = defaults["errorhandler"]


def _setting(conn: Any, name: str) -> object:
    """Read an attribute or, as the MySQL drivers have it, the getter beside a setter method."""
    value = _optional(conn, name)
    if _is_setter(name, value):
        getter = _optional(conn, f"get_{name}")
        return getter() if callable(getter) else _ABSENT
    return value


def _restore(conn: Any, name: str, value: object) -> None:
    if _is_setter(name, setter := getattr(conn, name)):
        setter(value)
    else:
        setattr(conn, name, value)


def _is_setter(name: str, value: object) -> bool:
    return name == "autocommit" and callable(value)
