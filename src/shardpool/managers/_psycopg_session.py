"""What a psycopg session is given when it opens, and how each return brings it back to that."""

from collections.abc import Callable
from typing import Any

from psycopg import DatabaseError, ProgrammingError
from psycopg.adapt import AdaptersMap

from shardpool import FastPath
from shardpool.adapters import watch
from shardpool.managers._psycopg_rules import can_commit, deliver_notifications, require_at_rest
from shardpool.managers._sessions import Hook, SessionRules
from shardpool.managers._steps import Steps


class Sessions(SessionRules):
    """Applies a manager's `configure`, `reset`, `check` and `clean_session`. Any thread may."""

    def set_up(self, conn: Any) -> Steps:
        as_dialed = _DriverSide(conn) if self._clean else None
        conn._pool = self  # Or a `with conn:` in `configure` would close it.
        yield from self._run_configure(conn)
        conn._pool = _Baseline(conn, as_dialed)
        self.outdated.opened(conn)

    def fast_path(self, conn: Any, ping_after: float) -> FastPath:
        is_clean = None if self.always_resets else conn._pool.is_clean
        return FastPath(conn.fileno(), 0 if self.always_checks else ping_after, is_clean)

    def check(self, conn: Any) -> Steps:
        yield from _run_hook("check", self._check, conn)

    def reset(self, conn: Any) -> Steps:
        baseline: _Baseline = conn._pool
        require_at_rest(conn)
        if caught := conn.pgconn.error_message:
            self._raise_if_outdated(conn, DatabaseError(caught.decode(errors="replace")))
        yield conn.rollback()
        if baseline.as_dialed is None:
            yield from baseline.settings.restore(conn)
        else:
            # `execute` would begin a transaction, inside which the server refuses this.
            yield conn.wait(conn._exec_command(b"DISCARD ALL"))
            yield from baseline.as_dialed.restore(conn)
            yield from self._run_configure(conn)
        yield from _run_hook("reset", self._reset, conn)

    def _run_configure(self, conn: Any) -> Steps:
        if self._configure:
            yield self._configure(conn)
            yield conn.commit()


def _run_hook(option: str, hook: Hook, conn: Any) -> Steps:
    if hook is not None:
        yield hook(conn)
        require_at_rest(conn)
        if not can_commit(conn):
            raise ProgrammingError(f"{option} left the connection in a failed transaction")
        yield conn.commit()


def disown(conn: Any) -> None:
    vars(conn).pop("_pool", None)


class _Baseline:
    """A connection as it was opened. Never changes, and is used by the connection's holder only.

    It is kept as `conn._pool`, whose presence also stops `with conn:` from closing the connection.
    """

    __slots__ = ("readable", "is_clean", "settings", "as_dialed")

    def __init__(self, conn: Any, as_dialed: "_DriverSide | None") -> None:
        self.readable = watch(conn.fileno())
        self.is_clean = _unchanged_since_now(conn)
        self.settings = _Settings(conn)
        self.as_dialed = as_dialed


def _unchanged_since_now(conn: Any) -> Callable[[Any], bool]:
    """The test of every return. It reads the fields behind psycopg's properties, to save calls."""
    autocommit, isolation_level = conn._autocommit, conn._isolation_level
    read_only, deferrable, row_factory = conn._read_only, conn._deferrable, conn.row_factory

    def is_clean(conn: Any) -> bool:
        pgconn = conn.pgconn
        return (
            not (pgconn.transaction_status or pgconn.error_message or conn.lock.locked())
            and conn._autocommit is autocommit
            and conn._isolation_level is isolation_level
            and conn._read_only is read_only
            and conn._deferrable is deferrable
            and conn.row_factory is row_factory
            and conn._pipeline is None
            and conn._tpc is None
        )

    return is_clean


class _Settings:
    """A record of how a connection begins its transactions and makes its rows."""

    def __init__(self, conn: Any) -> None:
        names = "autocommit", "isolation_level", "read_only", "deferrable"
        self._values = {name: getattr(conn, name) for name in names}
        self._row_factory = conn.row_factory

    def restore(self, conn: Any) -> Steps:
        conn.row_factory = self._row_factory
        for name, value in self._values.items():
            if getattr(conn, name) != value:
                yield getattr(conn, f"set_{name}")(value)


class _DriverSide:
    """A record of all that psycopg lets a borrower change, for use after `DISCARD ALL`."""

    def __init__(self, conn: Any) -> None:
        names = "cursor_factory", "server_cursor_factory", "prepare_threshold", "prepared_max"
        self._values = {name: getattr(conn, name) for name in names}
        self._settings = _Settings(conn)
        self._adapters = AdaptersMap(conn.adapters)  # Copies on write, so it costs little.
        self._notice_handlers = tuple(conn._notice_handlers)
        self._notify_handlers = tuple(conn._notify_handlers)

    def restore(self, conn: Any) -> Steps:
        deliver_notifications(conn)  # Or libpq would keep them for the next borrower.
        conn._notifies_backlog.clear()
        conn._notice_handlers[:] = self._notice_handlers
        conn._notify_handlers[:] = self._notify_handlers
        conn._adapters = AdaptersMap(self._adapters)
        conn._prepared = type(conn._prepared)()  # The server has forgotten the statements.
        for name, value in self._values.items():
            setattr(conn, name, value)
        yield from self._settings.restore(conn)
