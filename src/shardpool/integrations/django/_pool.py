"""A `Pool` of psycopg connections, with the methods of `psycopg_pool.ConnectionPool`.

Nothing here knows of Django.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import psycopg

import shardpool
from shardpool import Lease, Meta, Pool
from shardpool.adapters import PerProcess, acquire, callback, drain
from shardpool.integrations.django._errors import PoolClosed, PoolTimeout, TooManyRequests
from shardpool.integrations.django._loan import Loan
from shardpool.integrations.django._stats import LastPop, counters, gauges
from shardpool.managers.psycopg import Psycopg

Connection = psycopg.Connection[Any]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class Connections(Psycopg[Connection]):
    """Also pings any connection that has been idle since before `suspect_before`."""

    suspect_before = -math.inf  # Replaced whole by any thread, and a later time is never wrong.

    def recycle(self, conn: Any, meta: Meta) -> None:
        if time.monotonic() - meta.idle_for <= self.suspect_before:
            meta = meta._replace(idle_for=math.inf)
        super().recycle(conn, meta)


class ConnectionPool:
    """What `django.db.connection.pool` is. All methods are safe from any thread.

    Args:
        manager: Opens and resets the connections.
        min_size: How many connections `wait` opens. Otherwise they open on demand.
        check: Called with each connection that `getconn` is about to hand out.
        options: Passed to `shardpool.Pool`.
    """

    def __init__(
        self,
        manager: Connections,
        *,
        min_size: int,
        check: Callable[[Connection], object] | None = None,
        **options: Any,
    ) -> None:
        self._manager = manager
        self._check = callback("check", check)
        self._pool = Pool(manager, max_size=None, **options)
        self._last_pop = PerProcess(LastPop)
        config = self._pool.config
        self._min_size = min(min_size, config.max_total or min_size)
        self.timeout = config.acquire_timeout  # The user's to assign. Read once by each `getconn`.

    @property
    def shardpool(self) -> Pool[Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`."""
        return self._pool

    @property
    def name(self) -> str:
        return self._pool.config.name

    @property
    def min_size(self) -> int:
        return self._min_size

    @property
    def max_size(self) -> int | None:
        return self._pool.config.max_total

    @property
    def max_waiting(self) -> int:
        return self._pool.config.max_waiters or 0

    @property
    def max_lifetime(self) -> float | None:
        return self._pool.config.max_lifetime

    @property
    def max_idle(self) -> float | None:
        return self._pool.config.idle_timeout

    @property
    def num_workers(self) -> int | None:
        return self._pool.config.max_connecting

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def __repr__(self) -> str:
        return f"<shardpool's {type(self).__name__} {self.name!r}>"

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Raise `PoolClosed` if the pool is closed, and optionally `wait`. It starts out open."""
        if self.closed:
            raise PoolClosed(f"the pool {self.name!r} is closed, and cannot be reused")
        if wait:
            self.wait(timeout)

    def wait(self, timeout: float = 30.0) -> None:
        """Open `min_size` connections, retrying. At the timeout, close the pool and raise."""
        self.open()
        failure = None
        with ExitStack() as held:
            for time_left in _attempts(timeout):
                try:
                    while self._pool.metrics().live < self._min_size:
                        held.callback(self._acquire(time_left()).release)
                    return
                except PoolClosed:
                    raise
                except psycopg.OperationalError as error:
                    failure = error
        self.close()
        raise PoolTimeout(f"pool initialization incomplete after {timeout} sec") from failure

    def close(self, timeout: float = 5.0) -> None:
        """Close the idle connections now, and the others as they return."""
        metrics = self._pool.metrics()
        self._pool.close(wait=timeout if metrics.live == metrics.idle else None)

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextmanager
    def connection(self, timeout: float | None = None) -> Iterator[Connection]:
        """Lend a connection for a block, which commits on a clean exit and else rolls back."""
        loan = self._lend(timeout)
        try:
            yield loan.conn
            if loan.active and not loan.conn.closed:
                loan.conn.commit()
        finally:
            loan.release()

    def getconn(self, timeout: float | None = None) -> Connection:
        """Lend a connection until `putconn`, or its own `close()`."""
        return self._lend(timeout).conn

    def putconn(self, conn: Connection) -> None:
        """Take back a connection from `getconn`, rolling back any transaction."""
        if (loan := Loan.of(conn)) and loan.lender is self:
            loan.release()
        elif loan or not conn.closed:  # Closing it has already ended its loan.
            raise ValueError(f"can't return connection to pool {self.name!r}: it is not on loan")

    def _lend(self, timeout: float | None) -> Loan:
        timeout = self.timeout if timeout is None else timeout
        if self._check is None:
            return Loan(self._acquire(timeout), self)
        failure = None
        for time_left in _attempts(timeout):
            loan = Loan(self._acquire(time_left()), self)
            try:
                self._check(loan.conn)
                return loan
            except BaseException as error:
                loan.close()
                if not isinstance(error, Exception):
                    raise
                failure = error
        raise PoolTimeout(f"pool {self.name!r}: no connection passed `check` in time") from failure

    def _acquire(self, timeout: float | None) -> Lease[Connection]:
        try:
            return acquire(self._pool, timeout)
        except shardpool.PoolTimeout as error:
            raise PoolTimeout(str(error)) from error
        except shardpool.TooManyWaiters as error:
            raise TooManyRequests(str(error)) from error
        except shardpool.PoolClosed as error:
            raise PoolClosed(str(error)) from error

    def check(self) -> None:
        """Ping this thread's idle connections now, and the others before they are next lent."""
        self._manager.suspect_before = time.monotonic()
        with ExitStack() as held, suppress(psycopg.OperationalError):
            for _ in range(self._pool.local_idle()):
                held.callback(self._acquire(0).release)

    @staticmethod
    def check_connection(conn: Connection) -> None:
        """Raise unless an idle connection answers an empty query."""
        autocommit = conn.autocommit
        conn.autocommit = True
        try:
            conn.execute("")
        finally:
            if not conn.closed:
                conn.autocommit = autocommit

    def drain(self) -> None:
        """Close the idle connections now, and the others as they return. The pool stays open."""
        drain(self._pool)

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the cap, which is `min_size` unless `max_size` is given."""
        max_size = min_size if max_size is None else max_size
        if not 0 <= min_size <= max_size:
            raise ValueError("min_size must be 0 or more, and at most max_size")
        self._pool.resize(max_total=max_size)
        self._min_size = min_size

    def get_stats(self) -> dict[str, int]:
        """Return the gauges, and the counters since the last `pop_stats`."""
        return self._stats(pop=False)

    def pop_stats(self) -> dict[str, int]:
        """`get_stats`, and start the counters again. `shardpool.metrics()` is not affected."""
        return self._stats(pop=True)

    def _stats(self, *, pop: bool) -> dict[str, int]:
        last = self._last_pop()
        with last.lock:
            now = self._pool.metrics()
            window = now - last.reading
            if pop:
                last.reading = now
        sizes = {"pool_min": self.min_size, "pool_max": self.max_size or 0}
        return sizes | gauges(now) | counters(window)


def _attempts(timeout: float | None) -> Iterator[Callable[[], float]]:
    """Yield at once, then after growing pauses until the timeout. The value gives the time left."""
    limit = math.inf if timeout is None else timeout
    deadline, pause = time.monotonic() + limit, _FIRST_PAUSE

    def time_left() -> float:
        # Never quite 0 unless the caller said so, since that would wait for a dial without limit.
        return max(deadline - time.monotonic(), min(limit, 0.001))

    while True:
        yield time_left
        time.sleep(min(pause, time_left()))
        if time.monotonic() >= deadline:
            return
        pause = min(pause * 2, _LONGEST_PAUSE)
