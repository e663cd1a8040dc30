"""Frameworks get their settings from URLs, files and the environment, where all is text."""

from contextlib import suppress
from typing import Any

TUNING = (
    "max_lifetime",
    "idle_timeout",
    "max_uses",
    "reap_interval",
    "min_total",
    "budget",
    "max_waiters",
    "max_connecting",
    "retry_for",
    "leak_timeout",
    "on_event",
    "name",
)
"""The options of `Pool` that an adapter can pass on under their own names."""

_INVISIBLE = "\ufeff\u200b\u200e\u2060"  # A BOM, and what copying from a web page can bring.


def from_text(option: str, value: Any) -> Any:
    """Read a number, or "None", given as text. A `name` and other values stay as they are."""
    if not isinstance(value, str) or option == "name":
        return value
    value = unwrap(value)
    if value.lower() == "none":
        return None
    if option == "budget":
        raise ValueError("budget must be a shardpool.Budget, and cannot be given as text")
    if option == "on_event":
        raise ValueError("on_event must be a function, and cannot be given as text")
    for parse in int, float:
        with suppress(ValueError):
            return parse(value)
    what = "other text" if value else "an empty string"
    raise ValueError(f"{option} must be a plain number such as '30', or 'None', not {what}")


def all_from_text(options: dict[str, Any]) -> dict[str, Any]:
    """Apply `from_text` to each option."""
    return {option: from_text(option, value) for option, value in options.items()}


def unwrap(text: str) -> str:
    """Remove what a file or a shell leaves round a value: a BOM, white space, a pair of quotes."""
    text = text.strip().strip(_INVISIBLE).strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        return text[1:-1].strip()
    return text
