"""PyMySQL."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from shardpool.adapters.sql.mysql import MySQL
from shardpool.managers.pymysql import SESSION_TRACK, Baseline, Connection

from .base import Driver, DriverOptions


class PyMySQLDriver(Driver):
    packages = {"pymysql"}  # noqa: RUF012

    def __init__(self, conn: Any, settings: DriverOptions, configure: Callable[[], None]) -> None:
        catalog = settings.shared().setdefault(MySQL, MySQL())
        super().__init__(Connection.wrap(conn, catalog), settings, configure)
        self.session = self.conn.session

    @staticmethod
    def prepare_dial(args: Any, keywords: dict[str, Any]) -> None:
        keywords["client_flag"] = keywords.get("client_flag", 0) | SESSION_TRACK

    def settle(self) -> None:
        Baseline(self.conn, self._configure_again, self._settings.clean_session)

    def _configure_again(self, conn: Connection) -> None:
        if conn.baseline is not None:  # Otherwise it is new, and the listeners have just run.
            self._configure()

    def renew(self) -> None:
        self._replace(self.conn.renew())

    def reset(self) -> bool:
        self.conn.baseline.restore(self.conn)
        return True

    def in_transaction(self) -> bool:
        return bool(self.conn.in_transaction)

    def cancel(self, dial: Callable[[], Any]) -> None:
        if (conn := self.conn).running:
            with closing(Connection.wrap(dial(), conn.catalog)) as side:
                conn.baseline.cancel(conn, side)

    def disown(self) -> None:
        self.conn.pooled = False
