"""Frameworks get their settings from URLs, files and the environment, where all is text."""

from contextlib import suppress
from typing import Any

from .._budget import Budget
from .._config import OPTIONS, checked

_SET_BY_ADAPTERS = "max_size", "min_idle", "acquire_timeout", "reservoir", "max_total"
_PSYCOPG_POOLS = {
    "min_size": "min_total",
    "max_size": "max_total",
    "timeout": "acquire_timeout",
    "max_idle": "idle_timeout",
    "max_waiting": "max_waiters",
    "num_workers": "max_connecting",
}

TUNING = tuple(name for name in OPTIONS if name not in _SET_BY_ADAPTERS)
"""The options of `Pool` that an adapter can pass on under their own names."""

SETTINGS = "max_total", "acquire_timeout", *TUNING, *_PSYCOPG_POOLS
"""The names that `pool_keywords` takes."""

_SWITCHES = "clean_session", "lazy_begin"
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_INVISIBLE = "\ufeff\u200b\u200e\u2060"  # A BOM, and what copying from a web page can bring.


def from_text(option: str, value: Any) -> Any:
    """Read a number, a switch or "None" from text. A `name` and other values stay as they are."""
    if not isinstance(value, str) or option == "name":
        return value
    value = unwrap(value)
    if value.lower() == "none":
        return None
    if option in _SWITCHES:
        if value.lower() not in _TRUTH:
            raise ValueError(f"{option} must be True, False or None")
        return _TRUTH[value.lower()]
    if option in ("budget", "on_event"):
        raise ValueError(f"{option} cannot be given as text")
    for parse in int, float:
        with suppress(ValueError):
            return parse(value)
    what = "other text" if value else "an empty string"
    raise ValueError(f"{option} must be a plain number such as '30', or 'None', not {what}")


def all_from_text(options: dict[str, Any]) -> dict[str, Any]:
    """Apply `from_text` to each option."""
    return {option: from_text(option, value) for option, value in options.items()}


def pool_keywords(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn `SETTINGS` into the keywords of a pool with one cap for the process, and none by thread.

    psycopg_pool's names work too, and yield to ours. `min_total` is lowered to the cap and to the
    budget, as those are what protect the server.
    """
    options = all_from_text(settings)
    if options.get("max_waiting") == 0:  # which to psycopg_pool means no limit
        options["max_waiting"] = None
    for theirs, ours in _PSYCOPG_POOLS.items():
        if theirs in options:
            options.setdefault(ours, OPTIONS[ours](theirs, options.pop(theirs)))
    options |= checked(options)
    budget = options.get("budget")
    for cap in options.get("max_total"), isinstance(budget, Budget) and budget.limit:
        if cap and options.get("min_total", 0) > cap:
            options["min_total"] = cap
    return options | {"max_size": None}


def unwrap(text: str) -> str:
    """Remove what a file or a shell leaves round a value: a BOM, white space, a pair of quotes."""
    text = text.strip().strip(_INVISIBLE).strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        return text[1:-1].strip()
    return text
