"""The psycopg managers, with settings that can be assigned, and a record of how the dials went.

A pool that is dropped must be collected, so nothing here refers to it strongly.
"""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from shardpool.adapters import PerProcess, Steps
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg

from ._stats import StatsRecorder


class _Recording:
    def __init__(
        self, conninfo: Any, kwargs: Any, patience: float, report: Callable[[], None], **rest: Any
    ) -> None:
        # These three are the user's to assign. Each dial reads them afresh.
        self.conninfo, self.kwargs, self.reconnect_timeout = conninfo, kwargs, patience
        self.stats = PerProcess(StatsRecorder)
        self._report = WeakMethod(report)
        super().__init__(self.next_conninfo, kwargs=self.next_kwargs, **rest)  # type: ignore[call-arg]

    def next_conninfo(self) -> Any:
        return conninfo() if callable(conninfo := self.conninfo) else conninfo or ""

    def next_kwargs(self) -> Any:
        return kwargs() if callable(kwargs := self.kwargs) else kwargs or {}

    def _connect(self) -> Steps[Any]:
        started = time.monotonic()
        try:
            conn = yield from super()._connect()  # type: ignore[misc]
        except Exception:
            due = self.stats().dial_failed(started, self.reconnect_timeout)
            if due and (report := self._report()):
                report()
            raise
        self.stats().dial_succeeded(started)
        return conn


class StandInManager(_Recording, Psycopg[Any]): ...


class AsyncStandInManager(_Recording, AsyncPsycopg[Any]): ...
