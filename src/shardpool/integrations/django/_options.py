"""Reads a database's settings, for any driver. Those written for psycopg_pool keep working.

What each request reads is not read with `get`, which on 3.13t locks a dict that all threads share.
"""

from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from shardpool.adapters import SETTINGS, all_from_text, from_text, unwrap

_ADDRESS = "NAME", "HOST", "PORT", "USER", "TIME_ZONE"
_SESSION_OPTIONS = "options", "service", "isolation_level", "assume_role", "init_command"
_address = itemgetter(*_ADDRESS)

_DEFAULT_TOTAL = 4  # That of Django's own pool.

_NUMBERS = *SETTINGS, "ping_after"
_MODES = "transaction", "session"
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
    given = _from_word(settings["OPTIONS"]["pool"]) if "pool" in settings["OPTIONS"] else True
    return bool(given) or isinstance(given, Mapping)


def identity(settings: dict[str, Any]) -> tuple[Any, ...]:
    """Connections that differ in any of these settings or `OPTIONS` cannot share a pool."""
    options = settings["OPTIONS"]
    return *_address(settings), *[(key, options[key]) for key in _SESSION_OPTIONS if key in options]


def frozen(settings: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Gives the latest settings, but for those that would by now name another pool."""
    address = {name: settings[name] for name in _ADDRESS}
    fixed = {name: each for name, each in settings["OPTIONS"].items() if name in _SESSION_OPTIONS}

    def read() -> dict[str, Any]:
        options = settings["OPTIONS"].copy()
        others = {name: options[name] for name in options if name not in _SESSION_OPTIONS}
        return settings | address | {"OPTIONS": others | fixed}

    return read


def max_age(alias: str, settings: dict[str, Any]) -> Any:
    """Return `CONN_MAX_AGE`, which may be given as text."""
    try:
        return from_text("CONN_MAX_AGE", settings.get("CONN_MAX_AGE", 0))
    except ValueError as error:
        raise ImproperlyConfigured(f"DATABASES[{alias!r}]: {error}") from None


def pool_options(
    alias: str,
    settings: dict[str, Any],
    *,
    more_numbers: Collection[str] = (),
    more_hooks: Collection[str] = (),
) -> dict[str, Any]:
    """Return the options, always with `max_total`, `check` and `pool_mode`, or raise `ValueError`.

    `more_numbers` and `more_hooks` name those that only the caller's `ENGINE` has.
    """
    if "pool" in settings["OPTIONS"] and max_age(alias, settings) != 0:  # as Django's own does
        raise ImproperlyConfigured(
            f"Pooling doesn't support persistent connections. DATABASES[{alias!r}]['CONN_MAX_AGE'] "
            "must be 0, as the pool keeps connections open."
        )
    hook_names = "reset", *more_hooks
    others = "check", "clean_session", "pool_mode"
    given = _given(settings, (*_NUMBERS, *more_numbers, *hook_names, *others))
    hooks = {name: hook for name in hook_names if (hook := _from_word(given.pop(name, None)))}
    check = _from_word(given.pop("check", bool(_from_word(settings["CONN_HEALTH_CHECKS"]))))
    if (mode := unwrap(str(given.pop("pool_mode", None) or _MODES[0])).lower()) not in _MODES:
        raise ValueError(f"pool_mode must be {_MODES[0]!r} or {_MODES[1]!r}")
    options = {
        "name": f"django-{alias}",
        "check": bool(check) if isinstance(check, int) else check,
        "clean_session": _from_word(given.pop("clean_session", None)),
        "pool_mode": mode,
    }
    return options | hooks | _numbers(given)


def _given(settings: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return a copy of the options that have an effect, and refuse those that cannot."""
    pool = _from_word(settings["OPTIONS"].get("pool", True))
    if pool is not True and not isinstance(pool, Mapping):
        raise ValueError(f"it must be True, False or a dict, not {type(pool).__name__}")
    given = {} if pool is True else dict(pool)
    for name, reason in _UNSUPPORTED.items():
        if _from_word(given.pop(name, None)):
            raise ValueError(f"{name} is not supported: {reason}")
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"there is no option {unknown[0]!r}. The options are {', '.join(known)}")
    return given


def _numbers(given: dict[str, Any]) -> dict[str, Any]:
    """A thread has one connection as a rule, so `max_size` can only be the cap for the process."""
    numbers = all_from_text(given)
    if (min_size := numbers.pop("min_size", None)) is not None:
        numbers["min_size"] = int(min_size) if isinstance(min_size, float) else min_size
    cap = numbers.pop("max_size", None)
    # As in psycopg_pool, None itself means `min_size`. The text "None" is no limit, as elsewhere.
    if given.get("max_size") is None and not numbers.get("budget"):
        cap = numbers.get("min_size") or _DEFAULT_TOTAL
    return {"max_total": cap} | numbers


def _from_word(value: Any) -> Any:
    """Read True, False or None given as text. Other values stay as they are."""
    return _WORDS.get(unwrap(value).lower(), value) if isinstance(value, str) else value
