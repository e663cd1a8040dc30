"""`Pool` and `Lease`: the pool for threads."""

import sys
from threading import get_ident
from types import EllipsisType, TracebackType
from typing import Any, Self, TypeVar

from ..._config import Duration
from ..._core.lock import put_off
from ..._core.waiter import Completion, Waiter
from ..._engine import BlockingLeaseBase, BlockingPoolBase, now
from ..._manager import Manager
from ..._runtime.subinterpreters import wait_for_threads
from ..._runtime.tls import recover_from_tls
from ..base import BasePool
from ..flows import lifecycle, returns
from ..flows.checkout import checkout, resolve_timeout
from ..lease import BaseLease
from ..runner import require_real_threads
from .from_loop import FromLoop
from .runner import ThreadRunner, ThreadShard

C = TypeVar("C")


class Lease(BlockingLeaseBase[C, ThreadShard], BaseLease[C, ThreadShard]):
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
        failure = self._renew()
        if shard.runner.bound and shard.owner != get_ident():
            shard.runner.state.discard(self, None, None)
        else:
            shard.runner.run(returns.discard(shard.runner, self))
        recover_from_tls(sys.exception())
        if failure is not None:
            raise failure

    def _leave(self, commit: bool, error: object) -> None:
        if not self._must_wait(self._leave, commit, error):
            super()._leave(commit, error)

    def _return(self, commit: bool, error: object) -> None:
        shard = self._shard
        runner = shard.runner
        if self._must_wait(self._return, commit, error):
            return None
        if not runner.bound or shard.owner == get_ident():
            return runner.run(returns.give_back(runner, self, commit, error))
        completion = Completion(runner.waker())
        runner.start(
            "return", shard, returns.return_for_another(runner, self, commit, error, completion)
        )
        recover_from_tls(error)
        if completion.error is not None:
            raise completion.error
        return None

    def _after_commit(self, trouble: BaseException) -> None:
        try:
            self._return(False, trouble)
            raise trouble
        finally:
            del trouble  # or it, its traceback and this frame make a cycle

    def _after_reset(self, trouble: BaseException | None) -> None:
        if not self._must_wait(self._after_reset, trouble):
            self._shard.runner.run(returns.after_reset(self._shard.runner, self, trouble))

    def _must_wait(self, *call: Any) -> bool:
        """Whether a call cannot be made now: it has been put off, or the lease is inherited."""
        return bool(self._shard.runner.state.lock.defunct() or put_off(*call))


class Pool(BlockingPoolBase[Lease[C]], BasePool[Manager[C], ThreadRunner]):
    """A connection pool for threads.

    Each thread has its own shard, and a checkout that finds a connection there shares nothing with
    other threads. All methods are safe from any thread. Leaving `with pool:` closes it.
    """

    _manager_type = Manager
    _runner_type = ThreadRunner

    def warm(self) -> None:
        """Fill the calling thread's shard to `min_idle`, or as far as the limits allow.

        Raises what a dial raises, and `PoolTimeout` if one outlasts `acquire_timeout`.
        """
        self._runner.run(lifecycle.warm(self._runner, self._shard_for_a_miss()))

    def wait(self, timeout: Duration | EllipsisType | None = ...) -> None:
        """Open `min_total` connections, and return once they are open.

        Dials that may succeed later are retried until `timeout`, which is `acquire_timeout` unless
        given. Raises `PoolTimeout` then, and any other dial's error at once. The pool stays open.
        """
        runner = self._runner
        runner.run(lifecycle.await_total(runner, resolve_timeout(runner, timeout)))

    def close(self, wait: Duration | None = None) -> bool:
        """Close the pool, and say whether all its connections are closed yet.

        Waiters and later acquires get `PoolClosed`. Idle connections close now, and leased ones on
        return. `wait` gives all of that so long to finish. Closing again is harmless.
        """
        runner, patience = self._runner, lifecycle.resolve_wait(wait)
        if put_off(self.close):
            return False
        finished = runner.run(lifecycle.close(runner, runner.current_shard(), patience))
        wait_for_threads(0.1)
        self._let_go(finished)
        return finished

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
        if (shard := self._latest.local.shard) is not None and shard.mark[0]:
            return shard
        return self._runner.local.shard or self._runner.new_shard(Lease)

    def _shard_for_a_miss(self) -> ThreadShard:
        shard = self._shard()
        require_real_threads()
        if shard.ticker is None:
            shard.start_ticker()
        return shard

    async def _acquire_from_loop(self) -> Lease[C]:
        runner: Any = FromLoop(self._runner)
        shard = runner.state.lock.unshielded(self._shard_for_a_miss)
        flow = checkout(runner, shard, runner.config.acquire_timeout, now(), None, None, None)
        return await runner.run(flow)  # type: ignore[no-any-return]

    def _checkout(
        self,
        timeout: object,
        started: float,
        lease: Lease[C] | None,
        trouble: BaseException | None,
        waiter: Waiter | None,
    ) -> Lease[C]:
        runner = (shard := self._shard_for_a_miss()).runner
        seconds = resolve_timeout(runner, timeout)
        flow = checkout(runner, shard, seconds, started, lease, trouble, waiter)
        return runner.run(flow, undo=Lease.release)  # type: ignore[no-any-return]
