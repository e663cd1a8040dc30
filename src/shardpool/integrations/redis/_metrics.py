"""redis-py's own OpenTelemetry figures for a pool. Those that a version lacks are left out."""

import time
from importlib import import_module
from typing import Any


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"redis.observability.{module}"), name, _nothing)
    except ImportError:
        return _nothing


_pool_name = _find("attributes", "get_pool_name")
_count = _find("recorder", "record_connection_count")
_create_time = _find("recorder", "record_connection_create_time")
_wait_time = _find("recorder", "record_connection_wait_time")
_timeout = _find("recorder", "record_connection_timeout")
_states = _find("attributes", "ConnectionState")

IDLE, USED = getattr(_states, "IDLE", "idle"), getattr(_states, "USED", "used")


class Tally:
    """One connection's part in the counts. Only whoever holds the connection uses it."""

    def __init__(self, pool: object) -> None:
        self._pool_name = _pool_name(pool)
        self._state: object = None

    def count_as(self, state: object) -> None:
        """Count the connection as `IDLE` or `USED`, or with None no longer."""
        if self._state is not None:
            _count(pool_name=self._pool_name, connection_state=self._state, counter=-1)
        if state is not None:
            _count(pool_name=self._pool_name, connection_state=state, counter=1)
        self._state = state


def record_dial(pool: object, started: float) -> None:
    _create_time(connection_pool=pool, duration_seconds=time.monotonic() - started)


def record_wait(pool: object, started: float) -> None:
    _wait_time(pool_name=_pool_name(pool), duration_seconds=time.monotonic() - started)


def record_timeout(pool: object) -> None:
    _timeout(pool_name=_pool_name(pool))
