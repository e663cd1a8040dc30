"""A pool's constructor, and the attributes that show its arguments."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from shardpool import AsyncPool, Pool, adapters
from shardpool.adapters import all_from_text, callback, count, flag, from_text, time_limit

from ._stats import StatsRecorder

C = TypeVar("C")
T = TypeVar("T")

_FOR_MANAGER = "ping_after", "clean_session"
_USUAL_REAP, _SHORTEST_REAP = 30.0, 0.05


class _Setting(Generic[T]):
    """An attribute that is the `Config` field of another name, and so is read-only."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, pool: "PoolSettings[Any] | None", owner: object = None) -> T:
        return self if pool is None else getattr(pool._pool.config, self._field)  # type: ignore[return-value]

    def __set__(self, pool: object, value: T) -> None:
        raise AttributeError("this option cannot be assigned: give it to the constructor")


class _DialSetting(_Setting[T]):
    """An attribute that the manager keeps, and reads afresh at each dial."""

    def __get__(self, pool: "PoolSettings[Any] | None", owner: object = None) -> T:
        return self if pool is None else getattr(pool._manager, self._field)  # type: ignore[return-value]

    def __set__(self, pool: Any, value: T) -> None:
        setattr(pool._manager, self._field, value)


class PoolSettings(Generic[C]):
    _pool: Pool[Any] | AsyncPool[Any]
    _pool_type: ClassVar[type[Any]]
    _manager_type: ClassVar[type[Any]]
    _usual_connection_class: ClassVar[type[Any]]
    _start_filling: Callable[[], None]  # Starts the first dials, from the constructor.
    _report_outage: Callable[[], None]  # Calls `reconnect_failed` apart from the dial that failed.

    name = _Setting[str]("name")
    """The pool's name in errors, logs and metrics."""
    max_size = _Setting[int | None]("max_total")
    """The cap for the process. A pool with a budget may have none."""
    max_lifetime = _Setting[float | None]("max_lifetime")
    """The age at which a connection is replaced."""
    max_idle = _Setting[float | None]("idle_timeout")
    """How long a connection above `min_size` may stay idle."""
    num_workers = _Setting[int | None]("max_connecting")
    """How many connections may be opening at once."""
    conninfo = _DialSetting[Any]("conninfo")
    kwargs = _DialSetting[Any]("kwargs")
    reconnect_timeout = _DialSetting[float]("reconnect_timeout")
    """How long dials must fail before each call of `reconnect_failed`."""
    connection_class = _DialSetting[type[C]]("_connection_class")

    def __init__(
        self,
        conninfo: str | Callable[[], Any] = "",
        *,
        connection_class: type[C] | None = None,
        kwargs: Mapping[str, Any] | Callable[[], Any] | None = None,
        min_size: int = 4,
        max_size: int | None = None,
        open: bool | None = None,
        configure: Callable[[C], object] | None = None,
        check: Callable[[C], object] | None = None,
        reset: Callable[[C], object] | None = None,
        name: str | None = None,
        close_returns: bool = False,
        timeout: float | None = 30.0,
        max_waiting: int = 0,
        max_lifetime: float | None = 3600.0,
        max_idle: float | None = 600.0,
        reconnect_timeout: float | None = 300.0,
        reconnect_failed: Callable[[Any], object] | None = None,
        num_workers: int | None = 3,
        **options: Any,
    ) -> None:
        """Make a pool, and open it unless `open` is False. The arguments are psycopg_pool's.

        `options` are those in `shardpool.adapters.TUNING`, such as `budget` and `on_event`; the
        pool's `max_total` and `acquire_timeout`; and the manager's `ping_after` and
        `clean_session`.
        """
        awaited = self._pool_type is AsyncPool
        for key, value, kind, what in (
            ("conninfo", conninfo, str, "a string"),
            ("kwargs", kwargs, Mapping, "a dict"),
        ):
            if callable(value):
                callback(key, value, awaited=awaited)
            elif value is not None and not isinstance(value, kind):
                raise TypeError(f"{key} must be {what} or a function, not {type(value).__name__}")
        self._check = callback("check", check, awaited=awaited)
        self._reconnect_failed = callback("reconnect_failed", reconnect_failed, awaited=awaited)
        patience = from_text("reconnect_timeout", reconnect_timeout)
        patience = time_limit("reconnect_timeout", patience, zero=True)
        patience = math.inf if patience is None else patience
        if not hasattr(opens := connection_class or self._usual_connection_class, "connect"):
            raise TypeError("connection_class must be a subclass of psycopg's connection class")
        rest = all_from_text({key: options.pop(key) for key in _FOR_MANAGER if key in options})
        rest |= {"configure": configure, "reset": reset, "connection_class": opens}
        self._manager = self._manager_type(conninfo, kwargs, patience, self._report_outage, **rest)
        self._stats: Callable[[], StatsRecorder] = self._manager.stats

        theirs = {"name": name, "min_size": min_size, "max_size": max_size, "timeout": timeout}
        theirs |= {"max_waiting": max_waiting, "num_workers": num_workers}
        theirs |= {"max_lifetime": max_lifetime, "max_idle": max_idle}
        # `_min_size` is replaced whole by `resize`. The pool learns it when it is opened.
        self._min_size, for_pool = _pool_options(theirs, options, patience)
        self._pool = self._pool_type(self._manager, **for_pool)
        # These two are the user's to assign, and each use reads them once.
        self.timeout: float | None = self._pool.config.acquire_timeout
        self.close_returns = flag("close_returns", close_returns)
        self._opened = False  # Set by any thread, and never cleared.
        if open is None or flag("open", open):
            self._mark_open()
            self._start_filling()

    @property
    def closed(self) -> bool:
        """Whether the pool is closed, or is not open yet."""
        return not self._opened or self._pool.closed

    @property
    def min_size(self) -> int:
        """How many connections the pool keeps open."""
        return self._min_size

    @property
    def max_waiting(self) -> int:
        """How many callers may queue, or 0 for any number. Can be assigned."""
        return self._pool.config.max_waiters or 0

    @max_waiting.setter
    def max_waiting(self, value: int) -> None:
        self._pool.resize(max_waiters=value or None)

    def __repr__(self) -> str:
        name = repr(self.name) if hasattr(self, "_pool") else "not initialized"
        return f"<shardpool's {type(self).__name__} {name}>"

    def _mark_open(self) -> None:
        self._pool.resize(min_total=self._min_size)
        self._opened = True


def _pool_options(
    theirs: dict[str, Any], ours: dict[str, Any], reconnect_timeout: float
) -> tuple[int, dict[str, Any]]:
    """Return `min_size` and the pool's keywords. Of two names for one option, ours wins."""
    if unknown := [name for name in ours if name not in adapters.SETTINGS]:
        raise TypeError(f"there is no option {unknown[0]!r}")
    options = sized(theirs | ours)

    # The reaper also refills the pool, which is how it learns that an outage goes on.
    limits = options["idle_timeout"], options["max_lifetime"]
    soonest = min(reconnect_timeout, *(limit or math.inf for limit in limits))
    options.setdefault("reap_interval", min(max(soonest / 4, _SHORTEST_REAP), _USUAL_REAP))
    options.setdefault("retry_for", None)  # psycopg_pool's callers wait out their whole timeout.
    min_size = options["min_total"]  # Unless it is given by that name, it waits for `open`.
    return min_size, options | {"min_total": min_size if "min_total" in ours else 0}


def sized(settings: dict[str, Any]) -> dict[str, Any]:
    """Apply `pool_keywords`. With no cap and no budget, the pool is of a fixed size."""
    given = all_from_text(settings)
    min_size = count("min_size", given["min_size"])
    kept = count("min_total", given.get("min_total", min_size))
    if "max_total" in given:
        del given["max_size"]
    elif given["max_size"] is not None:
        count("max_size", given["max_size"], least=kept or 1)
    elif not given.get("budget"):
        given["max_size"] = max(kept, min_size)
    return adapters.pool_keywords(given)
