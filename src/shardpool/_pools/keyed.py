"""`KeyedPool` and `AsyncKeyedPool`: a pool for each tenant or host."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Generator, Hashable
from math import inf
from types import EllipsisType
from typing import Any, ClassVar, Generic, Self, TypeVar

from .._config import Duration
from .._copying import NeverCopied
from .._engine import now
from .._errors import PoolClosed
from .._ops.holders import Holder, holders_of
from .._runtime.fork import PerProcess
from .._runtime.loops.companions import shared_claim
from .._runtime.loops.ticker import Ticker
from .._runtime.threads import unless_short
from .flows.lifecycle import resolve_wait
from .loops.pool import AsyncLease, AsyncPool
from .threads.pool import Lease, Pool

K = TypeVar("K", bound=Hashable)
C = TypeVar("C")
P = TypeVar("P", bound=Pool[Any] | AsyncPool[Any])

UNUSED_FOR = 600.0
"""Seconds after which a pool with no `idle_timeout` of its own is dropped, if nobody uses it."""


class _Table(Generic[K, P]):
    """One process's pools. A forked child starts with none, and makes its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards the rest; but a lookup of a pool needs no lock
        self.pools: dict[K, P] = {}
        self.making: dict[K, threading.RLock] = {}  # held while that key's pool is made
        self.ticker: Ticker | None = None
        self.period = inf
        self.activity: dict[P, tuple[int, float]] = {}  # replaced whole, by the timer

    def stop_ticker(self) -> None:
        if self.ticker is not None:
            self.ticker.stop()
        self.ticker, self.period = None, inf


class _Keyed(NeverCopied, Generic[K, P]):
    _pool_type: ClassVar[type[Any]]

    def __init__(self, make_pool: Callable[[K], P]) -> None:
        """`make_pool(key)` is called at a key's first use, on the caller's thread."""
        if not callable(make_pool) or inspect.iscoroutinefunction(make_pool):
            raise TypeError("make_pool must be a plain function, which takes a key")
        self._make_pool = make_pool
        self._closed = False  # set once, under the lock
        self._table = PerProcess(_Table[K, P])

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._closed

    @property
    def pools(self) -> dict[K, P]:
        """A copy of the table of pools, for their `metrics()`."""
        return self._table().pools.copy()

    def holders(self) -> list[Holder]:
        """`Pool.holders`, for all the pools together. Each holder's `pool` is its pool's name."""
        return holders_of(*(pool._runner.state for pool in self.pools.values()))

    def _pool(self, key: K) -> P:
        table = self._table()
        if (pool := table.pools.get(key)) is not None and not pool.closed:
            return pool
        while True:
            with table.lock:
                self._require_open()
                making = table.making.setdefault(key, threading.RLock())
            with making:  # not the shared lock, so that a slow key holds up no other
                if (pool := table.pools.get(key)) is not None and not pool.closed:
                    return pool
                if table.making.get(key) is making:  # else its maker failed, and another is next
                    try:
                        return self._add(table, key, self._make_pool(key))
                    finally:
                        with table.lock:
                            table.making.pop(key, None)

    def _add(self, table: _Table[K, P], key: K, pool: P) -> P:
        if not isinstance(pool, self._pool_type):
            wanted, given = self._pool_type.__name__, type(pool).__name__
            raise TypeError(f"make_pool must return a new {wanted}, not {given}")
        if pool.closed:
            raise PoolClosed("make_pool returned a pool that is closed")
        with table.lock:
            if self._closed:
                pool._runner.shut(None, None, None)
            self._require_open()
            table.pools[key] = pool
            period = pool.config.reap_interval
            if period < table.period and (claim := unless_short(shared_claim)) is not None:
                table.stop_ticker()
                table.ticker, table.period = Ticker(claim, period, self._drop_unused), period
        return pool

    def _require_open(self) -> None:
        if self._closed:
            raise PoolClosed(f"this {type(self).__name__} is closed")

    def _drop_unused(self) -> None:
        """A caller who has just looked one of them up gets `PoolClosed`, and looks again."""
        table, moment, activity, dropped = self._table(), now(), {}, set()
        for pool in table.pools.copy().values():
            metrics = pool.metrics()
            calls = metrics.acquires + metrics.timeouts + metrics.rejected
            seen, since = table.activity.get(pool, (calls, moment))
            if seen != calls or metrics.pending or metrics.live > metrics.idle:
                since = moment
            if pool.closed or moment - since >= (pool.config.idle_timeout or UNUSED_FOR):
                dropped.add(pool)
            else:
                activity[pool] = calls, since
        table.activity = activity
        for pool in dropped:  # first, as `close` sees only those that are in the table
            pool._runner.shut(None, None, None)
        with table.lock:
            pools = table.pools.copy()
            table.pools = {key: pool for key, pool in pools.items() if pool not in dropped}
            if not table.pools:
                table.stop_ticker()

    def _shut(self) -> list[P]:
        table = self._table()
        with table.lock:
            self._closed = True
            table.stop_ticker()
        for pool in (pools := list(self.pools.values())):
            pool._runner.shut(None, None, None)
        return pools


class KeyedPool(_Keyed[K, Pool[C]]):
    """A `Pool` for each key, made on first use. Give them one `Budget` to limit them together.

    A pool that nobody has used for its `idle_timeout` is closed and dropped. All methods are safe
    from any thread. Leaving `with pools:` closes them all.
    """

    _pool_type = Pool

    def acquire(self, key: K, timeout: Duration | EllipsisType | None = ...) -> Lease[C]:
        """`Pool.acquire`, on the pool of `key`."""
        while True:
            pool = self._pool(key)
            try:
                return pool.acquire(timeout)
            except PoolClosed:
                if not pool.closed:
                    raise

    def close(self, wait: Duration | None = None) -> bool:
        """`Pool.close`, for every pool. `wait` is for all of them together."""
        patience, started = resolve_wait(wait), now()
        finished = True
        for pool in self._shut():
            finished &= pool.close(patience and max(started + patience - now(), 0))
        return finished

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncKeyedPool(_Keyed[K, AsyncPool[C]]):
    """`KeyedPool`, for `AsyncPool`s. `make_pool` is a plain function here too."""

    _pool_type = AsyncPool

    def acquire(self, key: K, timeout: Duration | EllipsisType | None = ...) -> "_Acquiring[C]":
        """`AsyncPool.acquire`, on the pool of `key`: await it, or use it in `async with`."""
        return _Acquiring(self._acquire(key, timeout))

    async def _acquire(self, key: K, timeout: Duration | EllipsisType | None) -> AsyncLease[C]:
        while True:
            pool = self._pool(key)
            try:
                return await pool.acquire(timeout)
            except PoolClosed:
                if not pool.closed:
                    raise

    async def close(self, wait: Duration | None = None) -> bool:
        """`AsyncPool.close`, for every pool."""
        resolve_wait(wait)
        return all(await asyncio.gather(*(pool.close(wait) for pool in self._shut())))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class _Acquiring(Coroutine[Any, Any, AsyncLease[C]]):
    __slots__ = ("_coroutine", "_lease")

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncLease[C]]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, AsyncLease[C]]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> C:
        self._lease = await self._coroutine
        return await self._lease.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._lease.__aexit__(*exc_info)
