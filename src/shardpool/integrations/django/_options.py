"""Turns a database's settings into pool options. Those written for psycopg_pool keep working."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured

from shardpool.adapters import TUNING, all_from_text

_DEFAULT_TOTAL = 4  # That of Django's own pool.

_OURS = "max_total", "acquire_timeout", "ping_after", *TUNING
# A thread has one connection at most, so `max_size` can only mean what it does to psycopg_pool.
_RENAMED = {
    "max_size": "max_total",
    "timeout": "acquire_timeout",
    "max_idle": "idle_timeout",
    "max_waiting": "max_waiters",
    "num_workers": "max_connecting",
}


def pool_options(alias: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `Pool`, and `ping_after`. A bad one raises `ValueError`."""
    if settings["CONN_MAX_AGE"] != 0:
        raise ImproperlyConfigured(
            f"DATABASES[{alias!r}]['CONN_MAX_AGE'] must be 0: otherwise threads keep their "
            "connections between requests, and the pool cannot share them."
        )
    given = settings["OPTIONS"].get("pool", True)
    if given is not True and not isinstance(given, dict):
        raise ValueError(f"it must be True, False or a dict, not {type(given).__name__}")
    given = {} if given is True else dict(given)
    always_ping = given.pop("check", settings["CONN_HEALTH_CHECKS"])
    given.pop("reconnect_timeout", None)
    if unknown := [name for name in given if name not in (*_OURS, *_RENAMED, "min_size")]:
        raise ValueError(f"there is no option {unknown[0]!r}. The options are {', '.join(_OURS)}")
    given = all_from_text(given)

    # psycopg_pool reads a missing `max_size` as `min_size`, and `max_waiting=0` as no limit.
    min_size = given.pop("min_size", None)
    if given.get("max_size") is None:
        given["max_size"] = min_size or _DEFAULT_TOTAL
    given["max_waiting"] = given.get("max_waiting") or None

    options = {"name": f"django-{alias}", "ping_after": 0 if always_ping else 1.0}
    options |= {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    return options | given
