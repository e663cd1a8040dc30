"""The limits that a pool is made with, and that `resize` can change."""

from typing import Any

from .._config import Config
from .._core.connection import Mobility
from .._manager import AsyncManager, Manager

_USUAL_SIZE = 16


def settle_limits(limits: dict[str, Any]) -> Config:
    """Fit checked options to each other."""
    budget = limits["budget"]
    caps = {"max_total": limits["max_total"], "the budget's limit": budget and budget.limit}
    for name, cap in caps.items():
        if cap and limits["min_total"] > cap:
            raise ValueError(f"min_total ({limits['min_total']}) is above {name} ({cap})")
    max_size = limits["max_size"]
    if max_size is ...:
        max_size = max(_USUAL_SIZE, next(filter(None, caps.values()), limits["min_total"]))
    min_idle = min(limits["min_idle"], max_size or limits["min_idle"])
    return Config(**limits | {"max_size": max_size, "min_idle": min_idle})


def require_movable(
    manager: Manager[Any] | AsyncManager[Any], mobility: Mobility, options: dict[str, Any]
) -> None:
    """Refuse limits on the whole pool where no thread can use, or close, another's connection."""
    tied = manager.thread_bound or not (mobility.movable or mobility.on_loops)
    for name in "max_total", "min_total", "budget":
        if options.get(name) and (manager.thread_bound if name == "max_total" else tied):
            raise ValueError(
                f"{name} cannot be used with a thread_bound manager: one thread's idle "
                "connections could keep all the others waiting"
            )
