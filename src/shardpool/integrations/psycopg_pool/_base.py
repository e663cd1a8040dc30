"""The options and the life of both pools, from `open` to `close`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeVar

import shardpool
from shardpool import AsyncPool
from shardpool.adapters import Steps, callback, flag, from_text, time_limit
from shardpool.integrations.psycopg_pool import _options
from shardpool.integrations.psycopg_pool._deadline import Deadline, pauses
from shardpool.integrations.psycopg_pool._lender import Lender
from shardpool.integrations.psycopg_pool._managers import Dials
from shardpool.integrations.psycopg_pool._theirs import PoolClosed, PoolTimeout

C = TypeVar("C")


class BasePool(Lender, Generic[C]):
    _pool_type: ClassVar[type[Any]]
    _manager_type: ClassVar[type[Any]]
    _usual_connection_class: ClassVar[type[Any]]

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
        _options.check_address(conninfo, kwargs, awaited=awaited)
        self._check = callback("check", check, awaited=awaited)
        self._reconnect_failed = callback("reconnect_failed", reconnect_failed, awaited=awaited)
        self._connection_class = connection_class or self._usual_connection_class
        self.close_returns = flag("close_returns", close_returns)

        patience = from_text("reconnect_timeout", reconnect_timeout)
        patience = time_limit("reconnect_timeout", patience, zero=True)
        patience = math.inf if patience is None else patience
        self._dials = Dials(conninfo, kwargs, patience, self._report_outage)
        self._stats = self._dials.stats
        for_manager = _options.manager_options(self._connection_class, options)
        self._manager = self._manager_type(
            self._dials, configure=configure, reset=reset, **for_manager
        )

        theirs = {"name": name, "min_size": min_size, "max_size": max_size, "timeout": timeout}
        theirs |= {"max_waiting": max_waiting, "num_workers": num_workers}
        theirs |= {"max_lifetime": max_lifetime, "max_idle": max_idle}
        # `_min_size` is replaced whole by `resize`.
        self._min_size, for_pool = _options.pool_options(theirs, options, patience)
        self._pool = self._pool_type(self._manager, **for_pool)
        self.timeout, self._opened = self._pool.config.acquire_timeout, False
        if open is None or flag("open", open):
            self._keep_min_size()
            self._opened = True
            self._start_filling()

    @abstractmethod
    def _start_filling(self) -> None:
        """Run `_fill` from the constructor."""

    @abstractmethod
    def _report_outage(self) -> None:
        """Call `reconnect_failed` apart from the dial that failed, as it may use the pool."""

    @property
    def closed(self) -> bool:
        """Whether the pool is closed, or is not open yet."""
        return not self._opened or self._pool.closed

    @property
    def min_size(self) -> int:
        """How many connections the pool keeps open."""
        return self._min_size

    @property
    def max_size(self) -> int | None:
        """The cap for the process. A pool with a budget may have none."""
        return self._pool.config.max_total

    @property
    def max_waiting(self) -> int:
        """How many callers may queue, or 0 for any number. Can be assigned."""
        return self._pool.config.max_waiters or 0

    @max_waiting.setter
    def max_waiting(self, value: int) -> None:
        self._pool.resize(max_waiters=value or None)

    @property
    def max_lifetime(self) -> float | None:
        """The age at which a connection is replaced."""
        return self._pool.config.max_lifetime

    @property
    def max_idle(self) -> float | None:
        """How long a connection above `min_size` may stay idle."""
        return self._pool.config.idle_timeout

    @property
    def num_workers(self) -> int | None:
        """How many connections may be opening at once."""
        return self._pool.config.max_connecting

    @property
    def connection_class(self) -> type[C]:
        """The class that is opened."""
        return self._connection_class

    @property
    def conninfo(self) -> Any:
        """Where the next connection goes. Can be assigned."""
        return self._dials.conninfo

    @conninfo.setter
    def conninfo(self, value: Any) -> None:
        self._dials.conninfo = value

    @property
    def kwargs(self) -> Any:
        """The keywords of the next connection. Can be assigned, or changed in place."""
        return self._dials.kwargs

    @kwargs.setter
    def kwargs(self, value: Any) -> None:
        self._dials.kwargs = value

    @property
    def reconnect_timeout(self) -> float:
        """How long dials must fail before each call of `reconnect_failed`. Can be assigned."""
        return self._dials.reconnect_timeout

    @reconnect_timeout.setter
    def reconnect_timeout(self, value: float) -> None:
        self._dials.reconnect_timeout = value

    def get_stats(self) -> dict[str, int]:
        """Return the gauges, and the counters since the last `pop_stats`."""
        return self._read_stats(pop=False)

    def pop_stats(self) -> dict[str, int]:
        """`get_stats`, and start the counters again. `shardpool.metrics()` is not affected."""
        return self._read_stats(pop=True)

    def __repr__(self) -> str:
        name = repr(self.name) if hasattr(self, "_pool") else "not initialized"
        return f"<shardpool's {type(self).__name__} {name}>"

    # Libraries such as procrastinate call these two, to open a connection beside the pool.

    def _resolve_conninfo(self) -> Any:
        return self._run(_result_of(self._dials.next_conninfo))

    def _resolve_kwargs(self) -> Any:
        return self._run(_result_of(self._dials.next_kwargs))

    def _read_stats(self, *, pop: bool) -> dict[str, int]:
        sizes = {"pool_min": self.min_size, "pool_max": self.max_size or 0}
        return sizes | self._stats().read(self._pool.metrics(), pop=pop)

    def _open(self, wait: bool, timeout: float) -> Steps[None]:
        if self._pool.closed:
            raise PoolClosed(f"the pool {self.name!r} is closed, and cannot be reused")
        if not self._opened:
            self._keep_min_size()
            self._opened = True
            yield from self._fill()
        if wait:
            yield from self._wait(timeout)

    def _keep_min_size(self) -> None:
        self._pool.resize(min_total=self._min_size)

    def _fill(self) -> Steps[None]:
        """Start the dials for `min_size`. What goes wrong with them is logged."""
        with suppress(Exception):
            yield self._pool.wait(0)

    def _wait(self, timeout: float) -> Steps[None]:
        if self.closed:
            raise self._not_open()
        self._keep_min_size()
        deadline = Deadline(timeout)
        for pause in pauses():
            try:
                yield from self._await_connections(deadline.left)
                return
            except shardpool.PoolClosed:
                raise self._not_open() from None
            except Exception as error:
                yield self._sleep(min(pause, deadline.left))
                if deadline.passed:
                    yield from self._close(0)
                    message = f"pool initialization incomplete after {timeout} sec"
                    raise PoolTimeout(message) from error

    def _await_connections(self, timeout: float) -> Steps[None]:
        yield self._pool.wait(timeout)

    def _resize(self, min_size: int, max_size: int | None) -> Steps[None]:
        given = {"min_size": min_size, "max_size": min_size if max_size is None else max_size}
        sizes = _options.sized(given | {"budget": self._pool.config.budget})
        self._pool.resize(min_total=sizes["min_total"], max_total=sizes["max_total"])
        self._min_size = sizes["min_total"]
        if self._opened:
            yield from self._fill()

    def _close(self, timeout: float) -> Steps[None]:
        """As in psycopg_pool, it waits for no borrower, and spares a pool that is not open yet."""
        if not self.closed:
            now = self._pool.metrics()
            yield self._pool.close(Deadline(timeout).limit if now.live == now.idle else None)

    def _call_reconnect_failed(self) -> Steps[None]:
        if self._reconnect_failed is not None and not self.closed:
            yield self._reconnect_failed(self)


def _result_of(function: Callable[[], Any]) -> Steps[Any]:
    return (yield function())
