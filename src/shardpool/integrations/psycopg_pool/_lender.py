"""How both pools lend a connection, and take it back."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg

import shardpool
from shardpool import AsyncPool, Pool
from shardpool.adapters import Steps, acquire, retryable
from shardpool.integrations.psycopg_pool._deadline import Deadline, pauses
from shardpool.integrations.psycopg_pool._loan import Loan
from shardpool.integrations.psycopg_pool._managers import AsyncConnections, Connections, Dials
from shardpool.integrations.psycopg_pool._stats import Stats
from shardpool.integrations.psycopg_pool._theirs import PoolClosed, PoolTimeout, TooManyRequests


class Lender(ABC):
    """The constructor sets every field. Only those with a comment change afterwards."""

    timeout: float | None  # The user's to assign. Read once by each `getconn`.
    close_returns: bool  # Likewise, by each `close()` of a connection.
    _opened: bool  # Set by any thread, and never cleared.
    _pool: Pool[Any] | AsyncPool[Any]
    _manager: Connections | AsyncConnections
    _dials: Dials
    _stats: Callable[[], Stats]
    _check: Callable[[Any], object] | None

    _waits_for_a_late_server = True

    @staticmethod
    @abstractmethod
    def _run(steps: Steps[Any]) -> Any:
        """Run steps, or give the coroutine that does."""

    @staticmethod
    @abstractmethod
    def _sleep(seconds: float) -> object:
        """The step that pauses."""

    @abstractmethod
    def getconn(self, timeout: float | None = None) -> Any: ...

    @abstractmethod
    def putconn(self, conn: Any) -> Any: ...

    @property
    def name(self) -> str:
        """The pool's name in errors, logs and metrics."""
        return self._pool.config.name

    def _not_open(self) -> PoolClosed:
        state = "is already closed" if self._opened else "is not open yet"
        return PoolClosed(f"the pool {self.name!r} {state}")

    def _getconn(self, timeout: float | None) -> Steps[Any]:
        self._stats().add("requests_num")
        if not self._opened:
            raise self._not_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        left = deadline.limit
        failure: Exception | None = None
        try:
            for pause in pauses():
                try:
                    loan = Loan((yield acquire(self._pool, left)), self)
                except shardpool.PoolClosed:
                    raise self._not_open() from None
                except shardpool.TooManyWaiters as error:
                    raise TooManyRequests(str(error)) from error
                except (shardpool.PoolTimeout, psycopg.OperationalError) as error:
                    failure, reason = error, str(error)
                    if not self._server_may_yet_answer(error):
                        break
                else:
                    failure = None if self._check is None else (yield from self._fault_in(loan))
                    if failure is None:
                        return loan.conn
                    reason = f"none passed `check` in pool {self.name!r}"
                yield self._sleep(min(pause, deadline.left))
                if deadline.passed:
                    break
                left = deadline.left
            waited = f"{deadline.elapsed:.2f} sec"
            raise PoolTimeout(f"couldn't get a connection after {waited}: {reason}") from failure
        except Exception:
            self._stats().add("requests_errors")
            raise
        finally:
            del failure  # Or it, its traceback and this frame make a cycle.

    def _server_may_yet_answer(self, error: Exception) -> bool:
        """A `Pool` waits only for a server that has answered before; psycopg_pool, for any."""
        if not self._waits_for_a_late_server or isinstance(error, shardpool.PoolTimeout):
            return False
        retry_for = self._pool.config.retry_for
        failing_for = max(time.monotonic() - self._dials.outage().since, 0)
        return retryable(error) and (retry_for is None or failing_for < retry_for)

    def _fault_in(self, loan: Loan) -> Steps[Exception | None]:
        """Run `check`. If the connection fails it, end the loan and give the reason."""
        assert self._check is not None
        try:
            yield self._check(loan.conn)
        except BaseException as error:
            yield loan.discard("connections_lost")
            if not isinstance(error, Exception):
                raise
            return error
        # With `close_returns`, it may be another borrower's by now.
        return None if loan.active else psycopg.OperationalError("`check` closed the connection")

    def _putconn(self, conn: Any) -> Steps[None]:
        if (loan := Loan.of(conn)) and loan.lender is self:
            yield self._take_back(loan)
        elif loan or not hasattr(conn, "_was_closed"):  # Closing it has already ended its loan.
            cause = f"it comes from pool {loan.lender.name!r}" if loan else "it is not on loan"
            raise ValueError(f"can't return connection to pool {self.name!r}: {cause}")

    def _take_back(self, loan: Loan) -> object:
        return loan.release()

    def _end_block(
        self, conn: Any, loan: Loan | None, started: float, error: BaseException | None
    ) -> Steps[None]:
        """End a `connection()` block. Subclasses rely on its going through `putconn`."""
        try:
            if error is None and loan and loan.returned:
                raise ValueError(
                    f"can't commit: the connection was returned to pool {self.name!r} inside its "
                    "`connection()` block, which returns it by itself"
                )
            if error is None and loan and loan.unsaved:
                raise shardpool.PoolError("not committed: the connection was closed in its block")
            if error is None and (loan is None or loan.active):
                yield self._manager.commit(conn)
        except Exception as failure:
            error = failure
            raise
        finally:
            self._stats().add("usage_ms", (time.monotonic() - started) * 1000)
            if loan and error is not None:
                loan.report(error)
            del error  # Or it, its traceback and this frame make a cycle.
            if loan is None or not loan.returned:
                yield self.putconn(conn)

    def _check_idle(self, most: int) -> Steps[None]:
        """A ping ends a connection's idleness, so those beyond `most` are left to time out."""
        self._manager.suspect_before = time.monotonic()
        now, held = self._pool.metrics(), []
        # Below its cap, the pool would dial before it took another thread's connection.
        at_cap = now.live == self._pool.config.max_total
        within_reach = now.idle if at_cap else self._pool.local_idle()
        try:
            with suppress(shardpool.PoolError, psycopg.OperationalError):
                for _ in range(min(within_reach, most)):
                    held.append((yield acquire(self._pool, 0)))
        finally:
            yield from _release(held)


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
    if conn.autocommit:
        yield conn.execute("")
        return
    yield conn.set_autocommit(True)
    try:
        yield conn.execute("")
    finally:
        with suppress(psycopg.Error):  # The query's own error says more.
            yield conn.set_autocommit(False)
