"""What the pools of other libraries do, and ours have no method for."""

from collections.abc import Coroutine
from threading import get_ident
from typing import Any, TypeVar, overload

from .._core.lock import put_off
from .._errors import PoolError
from .._pools.flows import lifecycle, returns
from .._pools.flows.checkout import NO_QUEUE
from .._pools.loops.pool import Acquiring, AsyncLease, AsyncPool
from .._pools.threads.pool import Lease, Pool
from .._runtime.cancellation import CancelledError, current
from .._runtime.steps import await_steps

C = TypeVar("C")


@overload
def acquire(pool: Pool[C], timeout: float | None) -> Lease[C]: ...
@overload
def acquire(pool: AsyncPool[C], timeout: float | None) -> Acquiring[C]: ...
def acquire(pool: Pool[C] | AsyncPool[C], timeout: float | None) -> Lease[C] | Acquiring[C]:
    """`pool.acquire(timeout)`, except that 0 means "do not queue", as it does to most pools.

    The caller then waits for a new connection, or gets `PoolTimeout` if none may open: at
    once, unless a connection is closing, whose place it awaits for up to 1 s.
    """
    return pool.acquire(NO_QUEUE if timeout == 0 else timeout)


@overload
def drain(pool: Pool[Any]) -> None: ...
@overload
def drain(pool: AsyncPool[Any]) -> Coroutine[Any, Any, None]: ...
def drain(pool: Pool[Any] | AsyncPool[Any]) -> Coroutine[Any, Any, None] | None:
    """`pool.invalidate()`, and close the idle connections now, waiting up to 1 s for that.

    Await it, for an `AsyncPool`.
    """
    if isinstance(pool, AsyncPool):
        return await_steps(lifecycle.drain(pool._runner, pool._runner.current_shard()))
    if not put_off(drain, pool):  # Some libraries call it from a finalizer.
        pool._runner.run(lifecycle.drain(pool._runner, pool._runner.current_shard()))
    return None


def pin(lease: Lease[Any] | AsyncLease[Any], reason: str) -> None:
    """Record why a lease is kept though nothing runs on it, for `holders()` and `Metrics.pins`.

    `reason` is a short fixed phrase, such as "a session setting", and never SQL or a value. A lease
    counts once, with its first reason. One that has ended is left alone.
    """
    if (connection := lease._connection) is not None and connection.pin_reason is None:
        connection.note_pin(reason)
        lease._shard.runner.state.last_pin_reason = reason


def follow_job(lease: Lease[Any] | AsyncLease[Any]) -> None:
    """Before a statement on a lease that jobs use in turn: let the caller's cancel reach it."""
    if (job := current()) is not None and job is not (earlier := lease._job):
        lease._job = lease._connection.job = job
        if earlier is not None and earlier.cancelled:  # Its request may still be on its way,
            lease._count_op(1)  # so the return must close the connection.
        if lease._shard.runner.hooks.cancel is not None:
            job.add_callback(lease._shard.cancel_queries)


def report_error(lease: Lease[Any] | AsyncLease[Any], error: BaseException) -> None:
    """Show the pool an error that the holder met, in case the manager finds it `outdated`."""
    runner = lease._shard.runner
    if not runner.state.lock.defunct() and not put_off(report_error, lease, error):
        returns.learn_from(runner, lease, error)


def begin(lease: Lease[Any] | AsyncLease[Any]) -> None:
    """Keep the lease's work in one transaction, which only a commit saves. It does no I/O."""
    lease._shard.runner.hooks.manager.begin(lease.conn)


def require_commit(lease: Lease[Any] | AsyncLease[Any]) -> None:
    """Raise `PoolError` unless a clean exit, here and now, would either commit or raise.

    Call it before ending a lease whose success will be reported to someone.
    """
    conn, shard = lease.conn, lease._shard
    if lease._job is not None and lease._job.cancelled:
        raise CancelledError("not committed: the job was cancelled")
    if isinstance(lease, Lease) and lease._shard.runner.bound and shard.owner != get_ident():
        cause = "the connection is thread_bound, and this is another thread"
    elif lease._ops:
        cause = "an operation from begin_op() is still open"
    elif not shard.runner.hooks.manager.can_commit(conn):
        cause = "the transaction has failed, or the connection is closed"
    else:
        return
    raise PoolError(f"not committed: {cause}")
