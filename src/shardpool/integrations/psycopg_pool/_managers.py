"""The psycopg managers, with what psycopg_pool's interface needs to know of them.

A pool that is dropped must be collected, so nothing here refers to it strongly.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakMethod

from shardpool import FastPath, Meta
from shardpool.adapters import PerProcess
from shardpool.integrations.psycopg_pool._stats import Stats
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg


class Outage:
    """One process's run of failed dials."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.since = self._reported_at = math.inf  # Written under `_lock`.

    def end(self) -> None:
        with self._lock:
            self.since = self._reported_at = math.inf

    def go_on(self, dial_started: float, report_every: float) -> bool:
        """Note a failed dial, and say whether a report is due."""
        with self._lock:
            if self.since == math.inf:
                self.since = self._reported_at = dial_started
            if due := (now := time.monotonic()) - self._reported_at >= report_every:
                self._reported_at = now
        return due


class Dials:
    """Says where each dial goes, and records how it went."""

    def __init__(
        self, conninfo: Any, kwargs: Any, reconnect_timeout: float, report: Callable[[], None]
    ) -> None:
        # These three are the user's to assign. Each dial reads them afresh.
        self.conninfo, self.kwargs, self.reconnect_timeout = conninfo, kwargs, reconnect_timeout
        self.stats, self.outage = PerProcess(Stats), PerProcess(Outage)
        self._report = WeakMethod(report)

    def next_conninfo(self) -> Any:
        return conninfo() if callable(conninfo := self.conninfo) else conninfo or ""

    def next_kwargs(self) -> Any:
        return kwargs() if callable(kwargs := self.kwargs) else kwargs or {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except Exception:
            if self.outage().go_on(started, self.reconnect_timeout) and (report := self._report()):
                report()
            raise
        self.outage().end()
        self.stats().add("connections_ms", (time.monotonic() - started) * 1000)


class _Rules:
    """What both managers add."""

    suspect_before = -math.inf  # Replaced whole by any thread, and a later time is never wrong.

    def __init__(self, dials: Dials, **options: Any) -> None:
        self._dials = dials
        options["kwargs"] = dials.next_kwargs
        super().__init__(dials.next_conninfo, **options)  # type: ignore[call-arg]

    def _inspect(self, conn: Any, meta: Meta) -> Meta:
        """Ask for a ping of any connection that has been idle since before `suspect_before`."""
        if time.monotonic() - meta.idle_for <= self.suspect_before:
            return meta._replace(idle_for=math.inf)
        return meta


class Connections(_Rules, Psycopg[Any]):
    def connect(self) -> Any:
        with self._dials.recording():
            return super().connect()

    def recycle(self, conn: Any, meta: Meta) -> None:
        super().recycle(conn, self._inspect(conn, meta))

    def fast_path(self, conn: Any) -> FastPath:
        return super().fast_path(conn)._replace(ping_after=0)  # Every checkout needs `_inspect`.


class AsyncConnections(_Rules, AsyncPsycopg[Any]):
    async def connect(self) -> Any:
        with self._dials.recording():
            return await super().connect()

    async def recycle(self, conn: Any, meta: Meta) -> None:
        await super().recycle(conn, self._inspect(conn, meta))

    def fast_path(self, conn: Any) -> FastPath:
        return super().fast_path(conn)._replace(ping_after=0)
