"""The part of the public surface that is the same on `Pool` and `AsyncPool`."""

import atexit
import weakref
from itertools import count as counter
from typing import Any, ClassVar, Generic, TypeVar

from .._config import Config, Duration, Reservoir, count, limit, seconds
from .._engine import Ring
from .._flows.flow import Hooks
from .._manager import AsyncManager, Manager, check_kind, override
from .._metrics import Metrics
from .._ops.diagnosis import Finding, diagnose
from .._runtime.process import in_forked_child, keep_forever, this_process
from .._state.idle import Mobility
from .._state.lock import put_off
from .runner import BaseDriver

M = TypeVar("M", bound=Manager[Any] | AsyncManager[Any])

_numbers = counter(1)  # `next` is atomic
_pools: set[weakref.ref["BasePool[Any]"]] = set()  # changed one atomic call at a time


class BasePool(Generic[M]):
    _manager_type: ClassVar[type[Any]]
    _driver_type: ClassVar[type[BaseDriver]]

    def __init__(
        self,
        manager: M,
        *,
        max_size: int | None = 16,
        min_idle: int = 0,
        acquire_timeout: Duration | None = 30,
        max_lifetime: Duration | None = 1800,
        idle_timeout: Duration | None = 600,
        max_uses: int | None = None,
        reap_interval: Duration = 30,
        reservoir: Reservoir | None = None,
        max_total: int | None = None,
        max_waiters: int | None = None,
        max_connecting: int | None = None,
        leak_timeout: Duration | None = None,
        name: str | None = None,
    ) -> None:
        """Make a pool. Nothing is opened and no thread is started until it is used.

        `Config` describes the options. Durations are seconds or `timedelta`, and None switches a
        limit off. A bad value raises `ValueError` or `TypeError` naming the option.
        """
        check_kind(manager, self._manager_type)
        if not isinstance(reservoir, Reservoir | None):
            raise TypeError(f"reservoir must be a Reservoir, not {type(reservoir).__name__}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if (period := seconds("reap_interval", reap_interval)) is None:
            raise ValueError("reap_interval must be a finite time above 0")
        max_size = limit("max_size", max_size)
        min_idle = count("min_idle", min_idle, least=0)
        config = Config(
            max_size=max_size,
            min_idle=min(min_idle, max_size or min_idle),
            acquire_timeout=seconds("acquire_timeout", acquire_timeout, zero=True),
            max_lifetime=seconds("max_lifetime", max_lifetime),
            idle_timeout=seconds("idle_timeout", idle_timeout),
            max_uses=limit("max_uses", max_uses),
            reap_interval=period,
            reservoir=reservoir,
            max_total=limit("max_total", max_total),
            max_waiters=limit("max_waiters", max_waiters, least=0),
            max_connecting=limit("max_connecting", max_connecting),
            leak_timeout=seconds("leak_timeout", leak_timeout),
            name=name or f"pool-{next(_numbers)}",
        )
        mobility = _mobility(manager, config)
        ring = Ring(reservoir.capacity) if reservoir else None
        if reservoir:
            reservoir._claim()
        # Replaced only by the fork hook.
        self._latest: Any = self._driver_type(config, Hooks(manager), mobility, ring)
        _pools.add(weakref.ref(self, _pools.discard))

    @property
    def _driver(self) -> Any:
        this_process()
        return self._latest

    @property
    def config(self) -> Config:
        """The settled options."""
        config: Config = self._driver.config
        return config

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return bool(self._driver.core.closed)

    def invalidate(self) -> None:
        """Retire every connection that has been opened, or has begun opening, so far.

        None of them is handed out again. Leases keep working, and close on return.
        """
        self._driver.core.invalidate()

    def metrics(self) -> Metrics:
        """The figures of the whole process."""
        core = self._driver.core
        metrics: Metrics = core.metrics() or core.read_metrics()
        return metrics

    def diagnose(self, since: Metrics | None = None) -> list[Finding]:
        """Say what is wrong and which setting to change, worst first. A healthy pool gives `[]`.

        It judges the time since an earlier `metrics()` reading, or else the pool's whole life.
        """
        return diagnose(self.config, self.metrics(), since, movable=self._driver.mobility.movable)

    def local_size(self) -> int:
        """The connections of the calling thread's shard: idle, leased or being opened."""
        shard = self._driver.current_shard()
        return 0 if shard is None else int(shard.size)

    def local_idle(self) -> int:
        """The idle connections of the calling thread's shard."""
        shard = self._driver.current_shard()
        return 0 if shard is None else int(shard.idle_count)

    def __repr__(self) -> str:
        if not hasattr(self, "_latest"):
            return f"<{type(self).__name__}, not initialized>"
        return f"<{type(self).__name__} {self.config.name!r}{', closed' if self.closed else ''}>"

    def __del__(self) -> None:
        driver = getattr(self, "_latest", None)
        if driver is None or driver.core.closed or driver.core.guard.defunct():
            return
        if not put_off(_close_dropped, driver):
            _close_dropped(driver)

    def _after_fork(self) -> None:
        old = self._latest
        keep_forever(old)
        ring = Ring(old.config.reservoir.capacity) if old.config.reservoir else None
        self._latest = self._driver_type(old.config, old.hooks, old.mobility, ring)
        if old.core.closed:
            self._latest.core.start_closed()


def _close_dropped(driver: BaseDriver) -> None:
    own = driver.current_shard()
    driver.shut(own, None, None)
    if own is not None:
        driver.do_chores(own)


def _mobility(manager: Manager[Any] | AsyncManager[Any], config: Config) -> Mobility:
    """What the manager allows, having checked that the options ask for no more."""
    on_loops = isinstance(manager, AsyncManager)
    hooks = [override(manager, name) is not None for name in ("detach", "attach")]
    obstacle = manager.immovable_reason
    if manager.thread_bound:
        obstacle = obstacle or "the manager is thread_bound"
        if config.max_total is not None:
            raise ValueError(
                "max_total cannot be used with a thread_bound manager: one thread's idle "
                "connections could keep all the others waiting"
            )
    elif on_loops and not all(hooks):
        obstacle = obstacle or "the manager does not define both detach and attach"
    if obstacle and config.reservoir is not None:
        raise ValueError(f"a reservoir is of no use, as these connections cannot move: {obstacle}")
    return Mobility(movable=not obstacle, hooked=not obstacle and any(hooks), on_loops=on_loops)


def _living() -> list[BasePool[Any]]:
    return [pool for reference in _pools.copy() if (pool := reference()) is not None]


def _reset_in_child() -> None:
    for pool in _living():
        pool._after_fork()


@atexit.register
def _leave_unfinished_jobs() -> None:
    """Their finalizers would run when the modules that they need are gone."""
    keep_forever([pool._latest for pool in _living()])


in_forked_child(_reset_in_child)
