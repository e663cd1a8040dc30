"""redis-py's own OpenTelemetry figures for a pool. Those that a version lacks are left out."""

import time
from importlib import import_module
from typing import Any


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


def _names_in(module: str) -> dict[str, Any]:
    try:
        return vars(import_module(f"redis.observability.{module}"))
    except ImportError:
        return {"_collector_resolved": True}


_recorder, _attributes = _names_in("recorder"), _names_in("attributes")
pool_name = _attributes.get("get_pool_name", _nothing)
_count = _recorder.get("record_connection_count", _nothing)
record_dial = _recorder.get("record_connection_create_time", _nothing)
_wait_time = _recorder.get("record_connection_wait_time", _nothing)
record_timeout = _recorder.get("record_connection_timeout", _nothing)
_states = _attributes.get("ConnectionState")

IDLE, USED = getattr(_states, "IDLE", "idle"), getattr(_states, "USED", "used")


def is_recording() -> bool:
    """False once redis-py has found that nothing collects its figures."""
    collector = _recorder.get("_metrics_collector")
    return collector is not None or not _recorder.get("_collector_resolved")


class Tally:
    """One connection's part in the counts. Only whoever holds the connection uses it."""

    def __init__(self, pool: object) -> None:
        self._pool_name = pool_name(pool)
        self.state: object = None

    def count_as(self, state: object) -> None:
        """Count the connection as `IDLE` or `USED`, or with None no longer."""
        if self.state is not None:
            _count(pool_name=self._pool_name, connection_state=self.state, counter=-1)
        if state is not None:
            _count(pool_name=self._pool_name, connection_state=state, counter=1)
        self.state = state


def record_wait(pool: object, tally: Tally, started: float) -> None:
    tally.count_as(USED)
    _wait_time(pool_name=pool_name(pool), duration_seconds=time.monotonic() - started)
