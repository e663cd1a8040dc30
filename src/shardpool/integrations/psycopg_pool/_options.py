"""Turns psycopg_pool's options into those of `shardpool.Pool`. An error names the one given."""

import math
from collections.abc import Mapping
from typing import Any

from shardpool.adapters import SETTINGS, all_from_text, callback, count, from_text, pool_keywords

FOR_MANAGER = "ping_after", "clean_session"

_USUAL_REAP, _SHORTEST_REAP = 30.0, 0.05


def pool_options(
    theirs: dict[str, Any], ours: dict[str, Any], reconnect_timeout: float
) -> tuple[int, dict[str, Any]]:
    """Return `min_size` and the pool's keywords. Of two names for one option, ours wins."""
    if unknown := [name for name in ours if name not in (*SETTINGS, *FOR_MANAGER)]:
        raise TypeError(f"there is no option {unknown[0]!r}")
    options = sized(theirs | {name: ours[name] for name in ours if name in SETTINGS})

    # The reaper also refills the pool, which is how it learns that an outage goes on.
    limits = options["idle_timeout"], options["max_lifetime"]
    soonest = min(reconnect_timeout, *(limit or math.inf for limit in limits))
    options.setdefault("reap_interval", min(max(soonest / 4, _SHORTEST_REAP), _USUAL_REAP))
    options.setdefault("retry_for", None)  # psycopg_pool's callers wait out their whole timeout.
    min_size = options["min_total"]  # Unless it is given by that name, it waits for `open`.
    return min_size, options | {"min_total": min_size if "min_total" in ours else 0}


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


def sized(settings: dict[str, Any]) -> dict[str, Any]:
    """Apply `pool_keywords`. With no cap and no budget, the pool is of a fixed size."""
    given = all_from_text(settings)
    min_size = count("min_size", given["min_size"])
    kept = count("min_total", given.get("min_total", min_size))
    if "max_total" in given:
        del given["max_size"]
    elif given["max_size"] is not None:
        count("max_size", given["max_size"], least=kept or 1)
    elif not given.get("budget"):
        given["max_size"] = max(kept, min_size)
    return pool_keywords(given)
