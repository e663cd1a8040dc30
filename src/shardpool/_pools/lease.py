"""What `Lease` and `AsyncLease` share."""

from asyncio import _get_running_loop, current_task
from types import TracebackType
from typing import Any, Self, TypeVar

from .._core.connection import WeakTask
from .._core.lock import put_off
from .._core.shard import AnyLease
from .._engine import LeaseBase
from .._errors import PoolError
from .._runtime import cancellation
from .flows import returns
from .shard import PoolShard

C = TypeVar("C")
S = TypeVar("S", bound=PoolShard, covariant=True)


class Operation:
    """An exchange on a connection. Until it completes, a return closes the connection."""

    __slots__ = ("_open",)

    def __init__(self, lease: AnyLease) -> None:
        lease._count_op(1)
        self._open = [lease]  # popping it is the completion

    def complete_op(self) -> None:
        """Say that nothing more is in flight. A second call does nothing."""
        try:
            lease = self._open.pop()
        except IndexError:
            return
        lease._count_op(-1)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.complete_op()


class BaseLease(LeaseBase[C, S]):
    __slots__ = ()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. Then `conn` raises, and ending it does nothing."""
        return not self._shard.mark[0]

    def take(self) -> C:
        """End the lease and keep the connection. The pool forgets it, and frees its place."""
        conn = self.conn
        if not self._claim():
            raise PoolError("this lease has ended: acquire another")
        returns.give_away(self._shard.runner, self, leaked=False)
        return conn

    def begin_op(self) -> Operation:
        """Mark the start of an exchange, such as a request that awaits its reply.

        If the lease ends before the guard's `complete_op()`, the connection is closed, so that its
        next user cannot read this reply. As a context manager, the guard completes on a clean exit.
        """
        _ = self.conn  # raises if the lease has ended
        return Operation(self)

    def _note_borrower(self) -> bool:
        shard, connection = self._shard, self._connection
        if (job := cancellation.current()) is not None:
            if job.cancelled:
                return False
            self._job = connection.job = job
            if shard.runner.hooks.cancel is not None:
                job.add_callback(shard.cancel_queries)
        if shard.loop is None and (loop := _get_running_loop()) and (task := current_task(loop)):
            connection.task = WeakTask(task)
        return True

    def _renew(self) -> BaseException | None:
        """Take the connection from its borrower. Gives what that raised, which poisons it."""
        runner, connection = self._shard.runner, self._connection
        if runner.hooks.renew is not None and not runner.state.lock.defunct():
            try:
                connection.conn = runner.hooks.renew(connection.conn)
            except BaseException as failure:
                self._count_op(1)
                return failure
        return None

    def _leave(self, commit: bool, error: object) -> Any:
        if (failure := self._renew()) is not None:
            return self._after_commit(failure)
        return self._return(commit, error)

    def _collected(self) -> None:
        runner = self._shard.runner
        if not runner.state.lock.defunct() and not put_off(returns.collected, runner, self):
            returns.collected(runner, self)
