"""What the blocking and the `async` pool do, written once as steps.

A connection on loan carries its lease, so there is no table, and any thread can return it.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg

import shardpool
from shardpool.adapters import Steps, acquire, report_error, retryable
from shardpool.managers.psycopg import session_of

from ._settings import PoolSettings, sized
from ._theirs import PoolClosed, PoolTimeout, TooManyRequests

C = TypeVar("C")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LONG_IDLE = shardpool.Meta(0, math.inf, 0, 0, None)  # It makes `recycle` ping.


class _FailedCheck(psycopg.OperationalError): ...


class StandIn(PoolSettings[C]):
    _run: Callable[[Steps[Any]], Any]  # Runs steps, or gives the coroutine that does.
    _sleep: Callable[[float], object]
    if TYPE_CHECKING:

        def putconn(self, conn: Any) -> Any: ...

    _waits_for_a_late_server = True

    def get_stats(self) -> dict[str, int]:
        """Return the gauges, and the counters since the last `pop_stats`."""
        return self._stats().read(self._pool.metrics(), self.min_size, self.max_size, pop=False)

    def pop_stats(self) -> dict[str, int]:
        """`get_stats`, and start the counters again. `shardpool.metrics()` is not affected."""
        return self._stats().read(self._pool.metrics(), self.min_size, self.max_size, pop=True)

    # Libraries such as procrastinate call these two, to open a connection beside the pool.

    def _resolve_conninfo(self) -> Any:
        return self._run(_result_of(self._manager.next_conninfo))

    def _resolve_kwargs(self) -> Any:
        return self._run(_result_of(self._manager.next_kwargs))

    def _open(self, wait: bool, timeout: float) -> Steps[None]:
        if self._pool.closed:
            raise PoolClosed(f"the pool {self.name!r} is closed, and cannot be reused")
        if not self._opened:
            self._mark_open()
            yield from self._fill()
        if wait:
            yield from self._wait(timeout)

    def _fill(self) -> Steps[None]:
        """Start the dials for `min_size`. What goes wrong with them is logged."""
        with suppress(Exception):
            yield self._pool.wait(0)

    def _wait(self, timeout: float) -> Steps[None]:
        if self.closed:
            raise self._not_open()
        self._mark_open()
        try:
            yield from self._retry(self._await_connections, timeout, lambda _: not self.closed)
        except Exception as error:
            if self.closed:
                raise self._not_open() from None
            yield from self._close(0)
            raise PoolTimeout(f"pool initialization incomplete after {timeout} sec") from error

    def _await_connections(self, timeout: float) -> Steps[None]:
        yield self._pool.wait(timeout)

    def _resize(self, min_size: int, max_size: int | None) -> Steps[None]:
        given = {"min_size": min_size, "max_size": min_size if max_size is None else max_size}
        sizes = sized(given | {"budget": self._pool.config.budget})
        self._pool.resize(min_total=sizes["min_total"], max_total=sizes["max_total"])
        self._min_size = sizes["min_total"]
        if self._opened:
            yield from self._fill()

    def _close(self, timeout: float) -> Steps[None]:
        """As in psycopg_pool, it waits for no borrower, and spares a pool that is not open yet."""
        if not self.closed:
            now = self._pool.metrics()
            yield self._pool.close(_seconds(timeout) if now.live == now.idle else None)

    def _not_open(self) -> PoolClosed:
        state = "is already closed" if self._opened else "is not open yet"
        return PoolClosed(f"the pool {self.name!r} {state}")

    def _call_reconnect_failed(self) -> Steps[None]:
        if self._reconnect_failed is not None and not self.closed:
            yield self._reconnect_failed(self)

    def _retry(
        self,
        attempt: Callable[[float], Steps[Any]],
        timeout: float | None,
        may_pass: Callable[[Exception], bool],
    ) -> Steps[Any]:
        """Repeat `attempt`, which is given the time left, while it fails in a way that may pass."""
        left, pause = _seconds(timeout), 0.0
        deadline = time.monotonic() + left
        while True:
            try:
                return (yield from attempt(left))
            except Exception as error:
                if not may_pass(error):
                    raise
                yield self._sleep(max(min(pause, deadline - time.monotonic()), 0))
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            pause = min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)

    def _getconn(self, timeout: float | None) -> Steps[Any]:
        self._stats().add("requests_num")
        if not self._opened:
            raise self._not_open()
        timeout, started = self.timeout if timeout is None else timeout, time.monotonic()
        try:
            return (yield from self._retry(self._lend, timeout, self._may_yet_lend))
        except Exception as error:
            self._stats().add("requests_errors")
            if isinstance(error, shardpool.PoolClosed):
                raise self._not_open() from None
            if isinstance(error, shardpool.TooManyWaiters):
                raise TooManyRequests(str(error)) from error
            if isinstance(error, shardpool.PoolTimeout | psycopg.OperationalError):
                waited = f"{time.monotonic() - started:.2f} sec"
                raise PoolTimeout(f"couldn't get a connection after {waited}: {error}") from error
            raise

    def _may_yet_lend(self, error: Exception) -> bool:
        """A `Pool` waits only for a server that has answered before; psycopg_pool, for any."""
        if isinstance(error, _FailedCheck):
            return True
        if not (self._waits_for_a_late_server and isinstance(error, psycopg.OperationalError)):
            return False
        retry_for = self._pool.config.retry_for
        return retryable(error) and (retry_for is None or self._stats().failing_for < retry_for)

    def _lend(self, timeout: float) -> Steps[Any]:
        lease = yield acquire(self._pool, timeout)
        conn = lease.conn
        conn._lease, conn._pool = lease, self  # Subclasses of `Connection` look in `_pool`.
        conn.close = lambda: self._run(self._close_lent(conn))  # psycopg tells nobody of one.
        try:
            if self._check is not None:
                yield self._check(conn)
                if lease_of(conn) is not lease:  # With `close_returns`, it may be another's by now.
                    raise psycopg.OperationalError("`check` closed the connection")
        except BaseException as error:
            if lease_of(conn) is lease:
                yield from self._discard(conn, "connections_lost")
            if isinstance(error, Exception):
                raise _FailedCheck(f"none passed `check` in pool {self.name!r}") from error
            raise
        return conn

    def _putconn(self, conn: Any) -> Steps[None]:
        lender = getattr(conn, "_pool", None)
        if lender is self and (lease := _take_lease(conn)):
            yield self._take_back(lease)
        elif not hasattr(conn, "_closed_unsaved"):  # Closing it has already ended its loan.
            name = getattr(lender, "name", None)
            cause = "it is not on loan" if name is None else f"it comes from pool {name!r}"
            raise ValueError(f"can't return connection to pool {self.name!r}: {cause}")

    def _take_back(self, lease: Any) -> object:
        return lease.release()

    def _discard(self, conn: Any, counter: str) -> Steps[None]:
        if lease := _take_lease(conn):
            self._stats().add(counter)
            yield lease.discard()

    def _close_lent(self, conn: Any) -> Steps[None]:
        if (lease := lease_of(conn)) is None or lease.inherited:
            return
        if self.close_returns:
            yield self.putconn(conn)
            return
        unsaved = session_of(conn).unsaved
        try:
            yield conn.__class__.close(conn)  # A subclass may call `putconn` instead.
        finally:
            if lease_of(conn) is lease:
                yield from self._discard(conn, "returns_bad")
                conn._closed_unsaved = unsaved

    def _end_block(
        self, conn: Any, lease: Any, started: float, error: BaseException | None
    ) -> Steps[None]:
        """End a `connection()` block. Subclasses rely on its going through `putconn`."""
        held, closed = lease_of(conn) is lease, hasattr(conn, "_closed_unsaved")
        try:
            if error is not None or (lease and lease.inherited):
                return
            if held:
                yield self._manager.commit(conn)
            elif not closed:
                raise ValueError(
                    f"can't commit: the connection was returned to pool {self.name!r} inside its "
                    "`connection()` block, which returns it by itself"
                )
            elif conn._closed_unsaved:
                raise shardpool.PoolError("not committed: the connection was closed in its block")
        except Exception as failure:
            error = failure
            raise
        finally:
            self._stats().add("usage_ms", (time.monotonic() - started) * 1000)
            if lease and held and error is not None:
                report_error(lease, error)
            del error  # Or it, its traceback and this frame make a cycle.
            if held or closed:
                yield self.putconn(conn)

    def _check_idle(self) -> Steps[None]:
        """A ping ends a connection's idleness, so those beyond `min_size` are left to time out."""
        now, held = self._pool.metrics(), []
        # Below its cap, the pool would dial before it took another thread's connection.
        at_cap = now.live + now.parked == self.max_size
        within_reach = now.parked + (now.idle if at_cap else self._pool.local_idle())
        try:
            with suppress(shardpool.PoolError, psycopg.OperationalError):
                for _ in range(min(within_reach, self.min_size)):
                    held.append(lease := (yield acquire(self._pool, 0)))
                    try:
                        yield self._manager.recycle(lease.conn, _LONG_IDLE)
                    except (psycopg.Error, OSError):
                        self._stats().add("connections_lost")
                        yield lease.discard()
        finally:
            yield from _release(held)


def lease_of(conn: object) -> Any:
    """None unless `conn` is on loan from `getconn`."""
    return getattr(conn, "_lease", None)


def _take_lease(conn: Any) -> Any:
    """End the loan. Of callers who race, one gets the lease, and the others None."""
    try:
        lease = conn._lease
        del conn._lease
    except AttributeError:
        return None
    conn._pool = True  # Unless it is true, psycopg's `with conn:` closes the connection.
    if not lease.inherited:  # In a forked child, `close()` must go on doing nothing.
        del conn.close
    return lease


def _release(leases: list[Any]) -> Steps[None]:
    """Release every one, even if interrupted."""
    interruption = None
    for lease in leases:
        try:
            yield lease.release()
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption


def ping(conn: Any) -> Steps[None]:
    """Run an empty query, outside any transaction."""
    autocommit = conn.autocommit
    if not autocommit:
        yield conn.set_autocommit(True)
    try:
        yield conn.execute("")
    finally:
        with suppress(psycopg.Error):  # The query's own error says more.
            yield conn.set_autocommit(autocommit)


def _seconds(timeout: float | timedelta | None) -> float:
    """A timeout that has already run out counts as 0."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return math.inf if timeout is None else max(timeout, 0)


def _result_of(function: Callable[[], Any]) -> Steps[Any]:
    return (yield function())
