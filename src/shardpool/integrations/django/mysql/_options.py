"""Turns a database's settings into pool options, under the names of the PostgreSQL `ENGINE`."""

from collections.abc import Mapping
from typing import Any

from shardpool.adapters import TUNING, all_from_text, from_text, unwrap

_DEFAULT_TOTAL = 4

_NUMBERS = "max_total", "acquire_timeout", "ping_after", *TUNING
_HOOKS = "check", "reset", "clean_session"
_RENAMED = {
    "max_size": "max_total",
    "timeout": "acquire_timeout",
    "max_idle": "idle_timeout",
    "max_waiting": "max_waiters",
    "num_workers": "max_connecting",
}
_WORDS = {"true": True, "1": True, "false": False, "0": False, "none": None, "": None}


def wants_pool(settings: dict[str, Any]) -> bool:
    given = _from_word(settings["OPTIONS"].get("pool", True))
    return bool(given) or isinstance(given, Mapping)


def pool_options(alias: str, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keyword arguments of the manager and of the pool. A bad one is a `ValueError`."""
    if from_text("CONN_MAX_AGE", settings["CONN_MAX_AGE"]) != 0:
        raise ValueError(
            "CONN_MAX_AGE must be 0 while there is a pool, or threads would keep their "
            "connections between requests"
        )
    given = _given(settings)
    hooks = {name: _from_word(given.pop(name)) for name in _HOOKS if name in given}
    check = hooks.pop("check", _from_word(settings["CONN_HEALTH_CHECKS"]))
    hooks["check"] = None if isinstance(check, int) else check
    options = {"name": f"django-{alias}", "max_size": None} | _numbers(given)
    always_ping = check and not callable(check)
    return hooks | {"ping_after": options.pop("ping_after", 0 if always_ping else 1.0)}, options


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    pool = _from_word(settings["OPTIONS"].get("pool", True))
    if pool is not True and not isinstance(pool, Mapping):
        raise ValueError(f"pool must be True, False or a dict, not {type(pool).__name__}")
    given = {} if pool is True else dict(pool)
    known = *_NUMBERS, *_HOOKS, *_RENAMED
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"pool has no option {unknown[0]!r}. The options are {', '.join(known)}")
    return given


def _numbers(given: dict[str, Any]) -> dict[str, Any]:
    numbers = all_from_text(given)
    if numbers.get("max_waiting") == 0:  # which to psycopg_pool means no limit
        numbers["max_waiting"] = None
    renamed = {ours: numbers.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in numbers}
    return {"max_total": None if numbers.get("budget") else _DEFAULT_TOTAL} | renamed | numbers


def _from_word(value: Any) -> Any:
    """Read True, False or None given as text. Other values stay as they are."""
    return _WORDS.get(unwrap(value).lower(), value) if isinstance(value, str) else value
