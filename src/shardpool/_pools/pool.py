"""`Pool` and `Lease`: the pool for threads."""

import sys
from threading import get_ident
from types import TracebackType
from typing import Any, Self, TypeVar

from .._config import Duration
from .._engine import BlockingLeaseBase, BlockingPoolBase
from .._flows import lifecycle, returns
from .._flows.checkout import checkout, resolve_timeout
from .._manager import Manager
from .._runtime.quiesce import quiesce
from .._runtime.tls import recover_from_tls
from .._state.lock import put_off
from .._state.records import Outcome
from .base import BasePool
from .blocking import BlockingDriver, ThreadShard, drive, drive_for_caller
from .lease import BaseLease

C = TypeVar("C")


class Lease(BlockingLeaseBase[C], BaseLease[C]):
    """The right to use one connection, from `Pool.acquire()`.

    As a context manager it gives the connection, commits on a clean exit, and returns it. If the
    block raises, the connection is closed unless the manager's `survives` vouches for it. A lease
    is one-shot, and any thread may end it.
    """

    __slots__ = ()

    def discard(self) -> None:
        """End the lease and close the connection."""
        if self._claim():
            self._discard()

    def _discard(self) -> None:
        shard = self._shard
        if self._must_wait(self._discard):
            return
        if shard.driver.bound and shard.owner != get_ident():
            shard.driver.core.discard(self, False, None)
        else:
            drive_for_caller(returns.discard(shard.driver, self))
        recover_from_tls(sys.exception())

    def _return(self, commit: bool, error: object) -> None:
        shard = self._shard
        driver = shard.driver
        if self._must_wait(self._return, commit, error):
            return None
        if not driver.bound or shard.owner == get_ident():
            return drive_for_caller(returns.give_back(driver, self, commit, error))
        outcome = Outcome(driver.bell())
        driver.start(
            "return", shard, returns.return_for_another(driver, self, commit, error, outcome)
        )
        recover_from_tls(error)
        if outcome.error is not None:
            raise outcome.error
        return None

    def _after_commit(self, trouble: BaseException) -> None:
        try:
            self._return(False, trouble)
            raise trouble
        finally:
            del trouble  # or it, its traceback and this frame make a cycle

    def _after_reset(self, trouble: BaseException | None) -> None:
        shard = self._shard
        core = shard.driver.core
        may_hand = core.relay.handing and trouble is None and shard.relays and not shard.busy
        if may_hand and (ticket := core.relay.hand(self)) is not None:
            if ticket.abandoned:
                core.give_up(ticket)
        elif not self._must_wait(self._after_reset, trouble):
            drive_for_caller(returns.after_reset(shard.driver, self, trouble))

    def _must_wait(self, *call: Any) -> bool:
        """Whether a call cannot be made now: it has been put off, or the lease is inherited."""
        return bool(self._shard.driver.core.guard.defunct() or put_off(*call))


class Pool(BlockingPoolBase[Lease[C]], BasePool[Manager[C]]):
    """A connection pool for threads.

    Each thread has its own shard, and a checkout that finds a connection there shares nothing with
    other threads. All methods are safe from any thread. Leaving `with pool:` closes it.
    """

    _manager_type = Manager
    _driver_type = BlockingDriver
    _driver: BlockingDriver

    def warm(self) -> None:
        """Fill the calling thread's shard to `min_idle`, or as far as the limits allow.

        Raises what a dial raises, and `PoolTimeout` if one outlasts `acquire_timeout`.
        """
        drive_for_caller(lifecycle.warm(self._driver, self._shard()))

    def close(self, wait: Duration | None = None) -> bool:
        """Close the pool, and say whether all its connections are closed yet.

        Waiters and later acquires get `PoolClosed`. Idle connections close now, and leased ones on
        return. `wait` gives all of that so long to finish. Closing again is harmless.
        """
        driver, patience = self._driver, lifecycle.resolve_wait(wait)
        if put_off(self.close):
            return False
        return drive_for_caller(lifecycle.close(driver, driver.current_shard(), patience))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _shard(self) -> ThreadShard:
        driver = self._driver
        return driver.local.shard or driver.new_shard(Lease)

    def _checkout(
        self,
        timeout: object,
        lease: Lease[C] | None,
        trouble: BaseException | None,
        started: float | None,
    ) -> Lease[C]:
        driver, shard = self._driver, self._shard()
        flow = checkout(driver, shard, resolve_timeout(driver, timeout), lease, trouble, started)
        granted: Lease[C] = drive(flow)
        try:
            quiesce()
        except BaseException:
            granted.release()
            raise
        return granted
