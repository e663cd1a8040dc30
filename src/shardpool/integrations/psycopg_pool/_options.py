"""Turns psycopg_pool's options into those of `shardpool.Pool`. An error names the one given."""

import math
from collections.abc import Mapping
from typing import Any

from shardpool.adapters import all_from_text, callback, from_text, time_limit
from shardpool.integrations._pool_options import FOR_POOL, RENAMED, within_limits

FOR_MANAGER = "ping_after", "clean_session"

_USUAL_REAP, _SHORTEST_REAP = 30.0, 0.05


def pool_options(
    theirs: dict[str, Any], ours: dict[str, Any], reconnect_timeout: float
) -> tuple[int, dict[str, Any]]:
    """Return `min_size` and the pool's keywords. Of two names for one option, ours wins."""
    if unknown := [name for name in ours if name not in (*FOR_POOL, *FOR_MANAGER)]:
        raise TypeError(f"there is no option {unknown[0]!r}")
    theirs = all_from_text(theirs)
    ours = all_from_text({name: ours[name] for name in FOR_POOL if name in ours})
    for name in "timeout", "max_idle", "max_lifetime":
        theirs[name] = duration(name, theirs[name], zero=name == "timeout")
    theirs["max_waiting"] = _count("max_waiting", theirs["max_waiting"] or 0, 0) or None
    if theirs["num_workers"] is not None:
        _count("num_workers", theirs["num_workers"], 1)
    min_size, cap = _first_sizes(theirs.pop("min_size"), theirs.pop("max_size"), ours)
    options = {RENAMED.get(name, name): value for name, value in theirs.items()} | ours

    # The reaper also refills the pool, which is how it learns that an outage goes on.
    limits = [duration(name, options[name]) for name in ("idle_timeout", "max_lifetime")]
    soonest = min(reconnect_timeout, *(limit or math.inf for limit in limits))
    options.setdefault("reap_interval", min(max(soonest / 4, _SHORTEST_REAP), _USUAL_REAP))
    options.setdefault("retry_for", None)  # psycopg_pool's callers wait out their whole timeout.
    return min_size, options | {"max_total": cap, "max_size": None}


def manager_options(connection_class: object, ours: dict[str, Any]) -> dict[str, Any]:
    if not hasattr(connection_class, "connect"):
        raise TypeError("connection_class must be a subclass of psycopg's connection class")
    return {
        "connection_class": connection_class,
        "ping_after": from_text("ping_after", ours.get("ping_after", 1.0)),
        "clean_session": ours.get("clean_session"),
    }


def check_address(conninfo: object, kwargs: object, *, awaited: bool) -> None:
    for name, value, kind, what in (
        ("conninfo", conninfo, str, "a string"),
        ("kwargs", kwargs, Mapping, "a dict"),
    ):
        if callable(value):
            callback(name, value, awaited=awaited)
        elif value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be {what} or a function, not {type(value).__name__}")


def duration(option: str, value: Any, *, zero: bool = False) -> float | None:
    """Read seconds, which may be text. Infinity is no limit, like None."""
    value = from_text(option, value)
    return None if value == math.inf else time_limit(option, value, zero=zero)


def sizes(min_size: Any, max_size: Any) -> tuple[int, int]:
    """Check the two together. Without a `max_size`, the pool is of a fixed size."""
    min_size = _count("min_size", from_text("min_size", min_size), 0)
    max_size = from_text("max_size", max_size)
    return min_size, _count("max_size", min_size if max_size is None else max_size, min_size or 1)


def _first_sizes(min_size: Any, max_size: Any, ours: dict[str, Any]) -> tuple[int, int | None]:
    """A budget takes the place of a `max_size` that is not given."""
    min_size = _count("min_size", min_size, 0)
    kept = _count("min_total", ours.get("min_total", min_size), 0)
    if "max_total" in ours or (max_size is None and ours.get("budget")):
        cap = None if ours.get("max_total") is None else _count("max_total", ours["max_total"], 1)
    else:
        _, cap = sizes(max(kept, min_size) if max_size is None else kept, max_size)
    return within_limits(kept, cap, ours.get("budget")), cap


def _count(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} must be a whole number, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{option} must be at least {least}, not {value}")
    return int(value)
