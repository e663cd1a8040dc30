"""Turns a database's settings into pool options. Those written for psycopg_pool keep working."""

from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from shardpool.adapters import all_from_text, from_text, unwrap
from shardpool.integrations.psycopg_pool._options import FOR_POOL, RENAMED

_DEFAULT_TOTAL = 4  # That of Django's own pool.
_DEFAULTS = {"max_lifetime": 1800, "num_workers": None}  # Those of `shardpool.Pool`.

_NUMBERS = *FOR_POOL, "ping_after", "min_size", "max_size", "reconnect_timeout", *RENAMED
_HOOKS = "reset", "reconnect_failed", "clean_session", "connection_class"
_SET_BY_DJANGO = "Django sets it itself"
_UNSUPPORTED = {
    "conninfo": "give the connection's parameters in the database's own settings",
    "kwargs": _SET_BY_DJANGO,
    "configure": _SET_BY_DJANGO,
    "open": _SET_BY_DJANGO,
    "close_returns": "Django would go on using a connection that had returned to the pool",
}
_WORDS = {"true": True, "1": True, "false": False, "0": False, "none": None, "": None}


def wants_pool(settings: dict[str, Any]) -> bool:
    given = _from_word(settings["OPTIONS"].get("pool", True))
    return bool(given) or isinstance(given, Mapping)


def max_age(alias: str, settings: dict[str, Any]) -> Any:
    """Return `CONN_MAX_AGE`, which may be given as text."""
    try:
        return from_text("CONN_MAX_AGE", settings.get("CONN_MAX_AGE", 0))
    except ValueError as error:
        raise ImproperlyConfigured(f"DATABASES[{alias!r}]: {error}") from None


def pool_options(alias: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of the pool. A bad one is a `ValueError`."""
    if max_age(alias, settings) != 0:
        raise ImproperlyConfigured(
            f"Pooling doesn't support persistent connections. DATABASES[{alias!r}]['CONN_MAX_AGE'] "
            "must be 0, or threads would keep their connections between requests."
        )
    given = _given(settings)
    hooks = {name: hook for name in _HOOKS if (hook := _from_word(given.pop(name, None)))}
    check = _from_word(given.pop("check", settings["CONN_HEALTH_CHECKS"]))
    always_ping = check and not callable(check)
    options: dict[str, Any] = {
        "name": f"django-{alias}",
        "check": check if callable(check) else None,
    }
    options["ping_after"] = 0 if always_ping else 1.0
    return _DEFAULTS | options | hooks | _numbers(given)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the options that have an effect, and refuse those that cannot."""
    pool = _from_word(settings["OPTIONS"].get("pool", True))
    if pool is not True and not isinstance(pool, Mapping):
        raise ValueError(f"it must be True, False or a dict, not {type(pool).__name__}")
    given = {} if pool is True else dict(pool)
    for name, reason in _UNSUPPORTED.items():
        if _from_word(given.pop(name, None)):
            raise ValueError(f"{name} is not supported: {reason}")
    known = *_NUMBERS, *_HOOKS, "check"
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"there is no option {unknown[0]!r}. The options are {', '.join(known)}")
    return given


def _numbers(given: dict[str, Any]) -> dict[str, Any]:
    """A thread has one connection as a rule, so `max_size` can only be the cap for the process."""
    numbers = all_from_text(given)
    if (min_size := numbers.get("min_size")) is None:
        numbers["min_size"] = _DEFAULT_TOTAL
    cap = numbers.pop("max_size", None)  # The text "None" means no limit.
    if given.get("max_size") is None and not numbers.get("budget"):
        cap = min_size or _DEFAULT_TOTAL
    return {"max_total": cap} | numbers


def _from_word(value: Any) -> Any:
    """Read True, False or None given as text. Other values stay as they are."""
    return _WORDS.get(unwrap(value).lower(), value) if isinstance(value, str) else value
