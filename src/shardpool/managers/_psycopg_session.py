"""What a psycopg session is given when it opens, and how each return brings it back to that."""

import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from psycopg import DatabaseError, ProgrammingError
from psycopg.adapt import AdaptersMap

from shardpool.adapters import OutdatedErrors, callback, flag, watch
from shardpool.managers._psycopg_rules import can_commit, deliver_notifications, require_at_rest
from shardpool.managers._steps import Steps

_Hook = Callable[[Any], object] | None

_CAUGHT_PAUSE = 0.5
"""Seconds between reports of an error that a borrower caught, as each costs its connection."""

# What every return puts back, read in one call. These are the fields behind psycopg's properties,
# each of which would cost a Python call on every return.
client_state = attrgetter(
    "_autocommit",
    "_isolation_level",
    "_read_only",
    "_deferrable",
    "row_factory",
    "_pipeline",
    "_tpc",
)


class Sessions:
    """Applies a manager's `configure`, `reset`, `check` and `clean_session`. Any thread may."""

    def __init__(
        self, configure: _Hook, reset: _Hook, check: _Hook, clean_session: bool, *, awaited: bool
    ) -> None:
        self._configure = callback("configure", configure, awaited=awaited)
        self._reset = callback("reset", reset, awaited=awaited)
        self._check = callback("check", check, awaited=awaited)
        self._clean = flag("clean_session", clean_session)
        self.always_resets = self._clean or reset is not None
        self.always_checks = check is not None
        self.outdated = OutdatedErrors()
        self._quiet_until = 0.0  # Replaced whole by any thread. A race costs one connection.

    def set_up(self, conn: Any) -> Steps:
        as_dialed = _DriverSide(conn) if self._clean else None
        conn._pool = self  # Or a `with conn:` in `configure` would close it.
        yield from self._run_configure(conn)
        conn._pool = _Baseline(conn, as_dialed)
        self.outdated.opened(conn)

    def check(self, conn: Any) -> Steps:
        yield from _run_hook("check", self._check, conn)

    def reset(self, conn: Any) -> Steps:
        baseline: _Baseline = conn._pool
        require_at_rest(conn)
        caught = conn.pgconn.error_message
        if caught and time.monotonic() >= self._quiet_until:
            error = DatabaseError(caught.decode(errors="replace"))
            if self.outdated(conn, error):  # The pool will ask again, and retire the others.
                self._quiet_until = time.monotonic() + _CAUGHT_PAUSE
                raise error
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


def _run_hook(option: str, hook: _Hook, conn: Any) -> Steps:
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

    __slots__ = ("readable", "state", "settings", "as_dialed")

    def __init__(self, conn: Any, as_dialed: "_DriverSide | None") -> None:
        self.readable = watch(conn.fileno())
        self.state = client_state(conn)
        self.settings = _Settings(conn)
        self.as_dialed = as_dialed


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
