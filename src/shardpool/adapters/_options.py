"""Checks on the managers' arguments. An error names the option and never repeats a string."""

import inspect
import math
from datetime import timedelta
from typing import TypeVar

_F = TypeVar("_F")

Duration = float | timedelta


def seconds(option: str, value: Duration, *, zero: bool = False) -> float:
    """Settle a finite duration that is above 0, or may be 0 if `zero`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{option} must be seconds or a timedelta, not {type(value).__name__}")
    if not 0 <= value < math.inf or (value == 0 and not zero):
        least = "at least" if zero else "above"
        raise ValueError(f"{option} must be finite and {least} 0, not {value}")
    return float(value)


def time_limit(option: str, value: Duration | None, *, zero: bool = False) -> float | None:
    """Settle a time limit that None switches off."""
    return None if value is None else seconds(option, value, zero=zero)


def flag(option: str, value: bool) -> bool:
    """Refuse a string, since "false" would count as true."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{option} must be True or False, not {type(value).__name__}")
    return bool(value)


def callback(option: str, value: _F, *, awaited: bool = False) -> _F:
    """Check an optional function, which may be `async` only if it will be `awaited`."""
    if value is not None and not callable(value):
        raise TypeError(f"{option} must be a function, not {type(value).__name__}")
    if inspect.iscoroutinefunction(value) and not awaited:
        raise TypeError(f"{option} must be a plain function: nothing here can await it")
    return value
