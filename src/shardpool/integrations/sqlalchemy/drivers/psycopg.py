"""psycopg 3, sync and async."""

from collections.abc import Callable
from typing import Any

from sqlalchemy.util.concurrency import await_only, greenlet_spawn

from shardpool import adapters
from shardpool.managers import psycopg as managers

from .base import Driver, DriverOptions


class PsycopgDriver(Driver):
    packages = {"psycopg"}  # noqa: RUF012

    def __init__(self, conn: Any, settings: DriverOptions, configure: Callable[[], None]) -> None:
        super().__init__(conn, settings, configure)
        kind: Any = managers.AsyncPsycopg if self._is_async else managers.Psycopg
        manager = kind(configure=_configure, clean_session=settings.clean_session)
        self._manager = settings.shared().setdefault(kind, manager)

    @staticmethod
    def prepare_dial(args: Any, keywords: dict[str, Any]) -> None:
        conninfo = " ".join(map(str, [*args, keywords.get("conninfo")]))
        keywords.update(adapters.libpq_timeout(conninfo, keywords))

    def settle(self) -> None:
        """It is tracked only from now, so that cleaning keeps the types of `first_connect`."""
        self.conn.commit()
        self._pgconn, steps = self.raw.pgconn, self._manager.adopt(self.raw)
        if self._is_async:
            await_only(adapters.await_steps(steps))
        else:
            adapters.run_steps(steps)
        self.session = managers.session_of(self.raw)
        self.raw._configure_again = self._configure_again

    def _configure_again(self) -> Any:
        return greenlet_spawn(self._run_listeners) if self._is_async else self._run_listeners()

    def _run_listeners(self) -> None:
        raw = self.raw
        handlers = list(raw._notice_handlers), list(raw._notify_handlers)
        self._configure()
        raw._notice_handlers[:], raw._notify_handlers[:] = handlers  # It had theirs already.

    def renew(self) -> None:
        self._replace(self._manager.renew(self.raw))

    def reset(self) -> bool:
        if step := self._manager.reset(self.raw):  # The blocking manager has done it.
            await_only(step)
        return True

    def in_transaction(self) -> bool:
        return bool(self._pgconn.transaction_status)

    def cancel(self, dial: Callable[[], Any]) -> Any:
        return self._manager.cancel(self.raw)

    def autocommit_switch(self) -> tuple[Any, str, object]:
        return self.raw, "_autocommit", True

    def is_busy(self) -> bool:
        return bool(self.raw.lock.locked())

    def cut_off(self) -> None:
        if step := self._manager.disconnect(self.raw):
            await_only(step)

    def disown(self) -> None:
        self._manager.disown(self.raw)
        del self.raw._configure_again


def _configure(conn: Any) -> Any:
    """The manager also calls it for a new connection, on which the listeners have just run."""
    return conn._configure_again() if hasattr(conn, "_configure_again") else None
