"""Checks on the managers' arguments. An error names the option and never repeats a string."""

import math
from datetime import timedelta


def seconds(option: str, value: float | timedelta, *, zero: bool = False) -> float:
    """Settle a finite duration that is above 0, or may be 0 if `zero`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{option} must be seconds or a timedelta, not {type(value).__name__}")
    if not 0 <= value < math.inf or (value == 0 and not zero):
        least = "at least" if zero else "above"
        raise ValueError(f"{option} must be finite and {least} 0, not {value}")
    return float(value)


def limit(option: str, value: float | timedelta | None) -> float | None:
    """Settle a time limit that None switches off."""
    return None if value is None else seconds(option, value)
