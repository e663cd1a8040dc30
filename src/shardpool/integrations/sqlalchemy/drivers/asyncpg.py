"""asyncpg."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy.util.concurrency import await_only

from shardpool import adapters
from shardpool.adapters.sql.postgresql import PostgreSQL
from shardpool.managers.asyncpg import renew, track

from .base import Driver, DriverOptions

_OF_ADAPTER = "isolation_level", "_isolation_setting", "readonly", "deferrable"


class AsyncpgDriver(Driver):
    packages = {"asyncpg"}  # noqa: RUF012

    def __init__(self, conn: Any, settings: DriverOptions, configure: Callable[[], None]) -> None:
        super().__init__(conn, settings, configure)
        catalog = settings.shared().setdefault(PostgreSQL, PostgreSQL())
        self.raw = conn._connection = track(self.raw, catalog)
        self._tracker = conn._connection.tracker
        self.session = self._tracker.session

    @staticmethod
    def prepare_dial(args: Any, keywords: dict[str, Any]) -> None:
        keywords.setdefault("timeout", adapters.CONNECT_TIMEOUT)

    def settle(self) -> None:
        self.conn.commit()
        await_only(self._tracker.load_catalog())
        self._tracker.mark_clean()
        self._of_adapter = {name: getattr(self.conn, name) for name in _OF_ADAPTER}

    def renew(self) -> None:
        old = self.conn
        self._forget_statements()  # They belong to the object that prepared them.
        self._replace(renew(self.raw))
        old._prepared_statement_cache = None

    def reset(self) -> bool:
        self.roll_back()
        for name, value in self._of_adapter.items():
            setattr(self.conn, name, value)
        if self._must_clean(self._tracker.changed):
            await_only(self._tracker.clean())
            self._forget_statements()
            self.session.clear()
            self._configure()
            self.settle()
        self.session.clear()
        return True

    def _forget_statements(self) -> None:
        if cache := self.conn._prepared_statement_cache:
            cache.clear()

    def in_transaction(self) -> bool:
        return bool(self._tracker.raw.is_in_transaction())

    def roll_back(self) -> None:
        """SQLAlchemy's adapter knows only of a transaction that it began."""
        self.conn.rollback()
        if self.in_transaction():
            await_only(self._tracker.roll_back())

    def cancel(self, dial: Callable[[], Any]) -> Any:
        return self._tracker.cancel()

    def autocommit_switch(self) -> tuple[Any, str, object]:
        return self.conn, "isolation_level", "autocommit"

    def is_busy(self) -> bool:
        return not (self._tracker.at_rest or self.raw.is_closed())

    def cut_off(self) -> None:
        self.raw.terminate()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Its `close()` waits for the server on its own loop, which may have stopped."""
        raw = self.raw
        if raw._loop is not asyncio.get_running_loop():
            raw.terminate()
        try:
            yield
        except asyncio.CancelledError:
            raw.terminate()
            raise
