"""A manager for PyMySQL, and so for MySQL and MariaDB.

A connection is handed out alive, outside any transaction, and with the session that `configure`
left. After ordinary reads and writes, a return sends nothing but the commit, if one is needed.

An adapter whose host dials by itself can use the same parts: `Connection.wrap` what was dialed,
make a `Baseline` of it, and at each return call `Connection.renew` and `Baseline.restore`.
"""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import pymysql

from shardpool import FastPath, Manager, Meta, adapters
from shardpool.adapters import Duration, PerProcess, callback, ping_threshold
from shardpool.adapters.sql.mysql import MySQL
from shardpool.managers.pymysql._baseline import Baseline
from shardpool.managers.pymysql._connection import SESSION_TRACK, Connection
from shardpool.managers.pymysql._url import connect_keywords

__all__ = ["PyMySQL", "Connection", "Baseline", "SESSION_TRACK", "connect_keywords"]

_CANCEL_TIMEOUT = 5.0

if TYPE_CHECKING:  # It is generic only in the stubs.
    _Connection = pymysql.connections.Connection[Any]
else:
    _Connection = pymysql.connections.Connection


class PyMySQL(adapters.SessionRules, Manager[_Connection]):
    """Pools PyMySQL's connections. A `with` block commits on a clean exit, and else rolls back.

    Args:
        url: A `mysql://` URL, or a function that returns one for each connection.
        kwargs: A function that gives more of `connect_kwargs` for each connection.
        configure: Called with each new connection. What it does is committed. It is called again
            whenever the session is cleaned.
        reset: Called at each return, after the rollback. What it does is committed, and if it
            raises the connection is closed.
        check: Called before a connection is lent again. If it raises, the caller gets another.
        clean_session: By default, a session is cleaned if its borrower may have changed it. True
            cleans at every return, and False never.
        ping_after: A connection idle for this long is pinged at checkout. None never pings one
            whose socket is quiet.
        connect_kwargs: Passed to `pymysql.connect`, and override the URL. `password` may be a
            function, which is called for each connection.
    """

    def __init__(
        self,
        url: str | Callable[[], str] = "",
        *,
        kwargs: Callable[[], Mapping[str, Any]] = dict,
        configure: Callable[[_Connection], object] | None = None,
        reset: Callable[[_Connection], object] | None = None,
        check: Callable[[_Connection], object] | None = None,
        clean_session: bool | None = None,
        ping_after: Duration | None = 1.0,
        **connect_kwargs: Any,
    ) -> None:
        if connect_kwargs.get("defer_connect"):
            raise ValueError("defer_connect is not supported: the pool connects on demand")
        self._url = callback("url", adapters.connection_string("url", url))
        super().__init__(configure, reset, check, clean_session, awaited=False)
        self._catalog = PerProcess(MySQL)
        self._ping_after = ping_threshold(ping_after)
        self._connect_kwargs = connect_kwargs
        self._more_kwargs = callback("kwargs", kwargs)

    def connect(self) -> _Connection:
        conn = self._dial()
        try:
            Baseline(conn, self._configure, self._clean)
        except BaseException:
            conn.close()
            raise
        return conn

    def _dial(self, **overrides: Any) -> Connection:
        given = {**self._connect_kwargs, **self._more_kwargs(), **overrides}
        keywords = connect_keywords(self._url(), given)
        if callable(password := keywords.get("password")):
            keywords["password"] = password = password()
        if isinstance(password, str):  # PyMySQL would try Latin-1, and fail with it in the error.
            keywords["password"] = password.encode(errors="surrogateescape")
        keywords["client_flag"] = keywords.get("client_flag", 0) | SESSION_TRACK
        keywords["defer_connect"] = True
        conn = Connection.wrap(pymysql.connect(**keywords), self._catalog())  # as tracers expect
        conn.connect()
        return conn

    def recycle(self, conn: Any, meta: Meta) -> None:
        adapters.check_connection(conn, meta, Connection.ping, self._ping_after)
        conn.baseline.run(self._check, conn)

    def begin(self, conn: Any) -> None:
        conn.begins = True

    def renew(self, conn: Any) -> Any:
        return conn.renew()

    def commit(self, conn: Any) -> None:
        conn.finish()

    def reset(self, conn: Any) -> None:
        if conn.caught is not None:
            self._raise_if_outdated(conn, conn.caught)
        conn.baseline.restore(conn)
        conn.baseline.run(self._reset, conn)

    def cancel(self, conn: Any) -> None:
        if conn.running:
            limits = dict.fromkeys(("connect_timeout", "read_timeout"), _CANCEL_TIMEOUT)
            with closing(self._dial(init_command=None, **limits)) as side:
                conn.baseline.cancel(conn, side)

    def fast_path(self, conn: Any) -> FastPath:
        return FastPath(
            conn._sock.fileno(),
            0 if self.always_checks else self._ping_after,
            None if self.always_resets else conn.baseline.holds_for,
        )

    def survives(self, conn: Any, error: Exception) -> bool:
        return conn.open and not conn.running

    def disown(self, conn: Any) -> None:
        conn.pooled = False

    def disconnect(self, conn: Any) -> None:
        """A statement that another thread has left running would keep its session and its locks."""
        holder = conn.busy_predecessor or conn
        with suppress(Exception):  # The side connection's dial runs the user's functions too.
            if holder.waiting:
                self.cancel(holder)
        holder.close(wait=_CANCEL_TIMEOUT)
