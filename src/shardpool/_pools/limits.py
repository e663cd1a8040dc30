"""The limits that a pool is made with, and that `resize` can change."""

from typing import Any

from .._config import Config, Reservoir
from .._core.connection import Mobility
from .._manager import AsyncManager, Manager, override

_AnyManager = Manager[Any] | AsyncManager[Any]
_USUAL_SIZE = 16


def settle(limits: dict[str, Any], manager: _AnyManager, mobility: Mobility) -> Config:
    """Fit checked options to each other, and to where the manager lets a connection go."""
    tied = manager.thread_bound or mobility is Mobility.ONE_THREAD
    for name in "max_total", "min_total", "budget":
        if limits[name] and (manager.thread_bound if name == "max_total" else tied):
            raise ValueError(
                f"{name} cannot be used with a thread_bound manager: one thread's idle "
                "connections could keep all the others waiting"
            )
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


def mobility_of(manager: _AnyManager, reservoir: Reservoir | None) -> Mobility:
    """What the manager allows, having checked that a reservoir would be of use."""
    on_loops = isinstance(manager, AsyncManager)
    hooks = [override(manager, name) is not None for name in ("detach", "attach")]
    obstacle = manager.immovable_reason
    if manager.thread_bound:
        obstacle = obstacle or "the manager is thread_bound"
    elif on_loops and not all(hooks):
        obstacle = obstacle or "the manager does not define both detach and attach"
    if obstacle and reservoir is not None:
        raise ValueError(f"a reservoir is of no use, as these connections cannot move: {obstacle}")
    if on_loops:
        return Mobility.ONE_LOOP if obstacle else Mobility.ANY_LOOP
    if obstacle:
        return Mobility.ONE_THREAD
    return Mobility.ANY_THREAD_WITH_HOOKS if any(hooks) else Mobility.ANY_THREAD
