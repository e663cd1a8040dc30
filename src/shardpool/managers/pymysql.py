"""A manager for PyMySQL, and so for MySQL and MariaDB.

A connection is handed out alive, outside any transaction, and with the settings that it had when it
was opened. While nothing is amiss, a checkout and a return send nothing but the commit, if one is
needed. No check of ours waits beyond the acquire's deadline.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pymysql

from shardpool import FastPath, Manager, Meta, adapters
from shardpool.adapters import Duration, callback, ping_threshold
from shardpool.managers._conninfo import require_text
from shardpool.managers._mysql_url import connect_keywords
from shardpool.managers._pymysql_connection import Connection, at_rest, commit
from shardpool.managers._pymysql_session import Sessions, is_clean

__all__ = ["PyMySQL"]

if TYPE_CHECKING:  # It is generic only in the stubs.
    _Connection = pymysql.connections.Connection[Any]
else:
    _Connection = pymysql.connections.Connection


class PyMySQL(Manager[_Connection]):
    """Pools PyMySQL's connections. A `with` block commits on a clean exit, and else rolls back.

    Args:
        url: A `mysql://` URL, or a function that returns one for each connection.
        configure: Called with each new connection. What it does is committed, and every return
            restores the settings that it leaves.
        reset: Called at each return, after the rollback. What it does is committed, and if it
            raises the connection is closed.
        check: Called before a connection is lent again. If it raises, the caller gets another.
        clean_session: At each return, discard the session's state and run `configure` again.
        ping_after: A connection idle for this long is pinged at checkout. None never pings one
            whose socket is quiet.
        connect_kwargs: Passed to `pymysql.connect`, and override the URL. `password` may be a
            function, which is called for each connection.
    """

    def __init__(
        self,
        url: str | Callable[[], str] = "",
        *,
        configure: Callable[[_Connection], object] | None = None,
        reset: Callable[[_Connection], object] | None = None,
        check: Callable[[_Connection], object] | None = None,
        clean_session: bool = False,
        ping_after: Duration | None = 1.0,
        **connect_kwargs: Any,
    ) -> None:
        if connect_kwargs.get("defer_connect"):
            raise ValueError("defer_connect is not supported: the pool connects on demand")
        self._url = callback("url", url) if callable(url) else require_text("url", url)
        self._sessions = Sessions(configure, reset, check, clean_session, awaited=False)
        self._ping_after = ping_threshold(ping_after)
        self._connect_kwargs = connect_kwargs

    def connect(self) -> _Connection:
        url = require_text("url", self._url()) if callable(self._url) else self._url
        keywords = connect_keywords(url, self._connect_kwargs)
        if callable(password := keywords.get("password")):
            keywords["password"] = password = password()
        if isinstance(password, str):  # PyMySQL would try Latin-1, and fail with it in the error.
            keywords["password"] = password.encode()
        conn = Connection(**keywords)
        try:
            self._sessions.set_up(conn)
        except BaseException:
            self.disconnect(conn)
            raise
        return conn

    def recycle(self, conn: Any, meta: Meta) -> None:
        adapters.check_connection(conn, meta, _ping, self._ping_after)
        if self._sessions.always_checks:
            self._sessions.check(conn)

    def commit(self, conn: Any) -> None:
        if not conn._closed:  # Closing it inside the block is no error, but losing it is.
            commit(conn)

    def reset(self, conn: Any) -> None:
        self._sessions.reset(conn)

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def fast_path(self, conn: Any) -> FastPath:
        """Never skips `recycle`: after a late `close()`, the descriptor may be another socket's."""
        return FastPath(-1, 0, None if self._sessions.always_resets else is_clean)

    def outdated(self, conn: _Connection, error: Exception) -> adapters.Outdated:
        return self._sessions.outdated(conn, error)

    def survives(self, conn: Any, error: Exception) -> bool:
        return at_rest(conn)

    def can_commit(self, conn: Any) -> bool:
        """False once the connection is closed, or a deadlock has undone the transaction's start."""
        return conn.open and not conn.deadlocked

    def socket_of(self, conn: _Connection) -> int | None:
        return adapters.socket_of(conn)

    def disown(self, conn: Any) -> None:
        conn.baseline = None

    def disconnect(self, conn: _Connection) -> None:
        if conn.open:  # PyMySQL's `close` raises the second time.
            conn.close()


def _ping(conn: Connection) -> None:
    conn.ping(reconnect=False)
