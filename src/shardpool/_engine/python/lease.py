"""A lease's one-shot state, and the clean return."""

from asyncio import _get_running_loop
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import ref

from ..._errors import PoolError
from . import clock
from .clock import monotonic, now
from .shard import ShardBase

C = TypeVar("C")
S = TypeVar("S", bound=ShardBase[Any], covariant=True)


class LeaseBase(Generic[C, S]):
    """Carries a connection from the moment that it leaves the pool until it is back.

    A lease with a connection is either *held*, by the user, or in the pool's *custody*: being
    checked, or being returned. Whoever wins `_claim` has the custody. As the connection is never
    out of both the pool and a lease, an interrupted call cannot lose it: the lease's finalizer is
    the backstop.
    """

    __slots__ = ("_shard", "_connection", "_held", "_unentered", "_ops", "_job", "__weakref__")

    def __init__(self, shard: S) -> None:
        self._shard = shard
        # Written by the custodian, or for it under the pool's lock.
        self._connection: Any = None
        self._held: list[C] = []  # the connection while held; popping it is the claim
        self._unentered = [None]  # emptying it is the claim on the one `with` block
        self._ops = 0  # operations begun and not completed; written by the holder
        self._job: Any = None  # its taker's `Cancellation`; set before it is handed out, or never

    @property
    def conn(self) -> C:
        """The driver's own connection. Raises `PoolError` once the lease has ended."""
        try:
            conn = self._held[0]
        except (IndexError, AttributeError):
            raise PoolError("this lease has ended: acquire another") from None
        if not self._shard.mark[0]:
            raise PoolError("this lease was taken before a fork, by the parent: acquire another")
        return conn

    def _enter(self) -> C:
        """Begin the block. Were a second let in, its exit would end the lease under the first."""
        for conn in self._held:
            if self._shard.mark[0]:
                try:
                    del self._unentered[0]
                except IndexError:
                    message = "this lease is already in a `with` block: acquire another"
                    raise PoolError(message) from None
                return conn
        return self.conn  # raises

    def _hand_out(self, moment: float | None = None) -> bool:
        """Pass from custody to the user, unless it has expired or the user's job is cancelled."""
        shard, connection = self._shard, self._connection
        moment, loop = now() if moment is None else moment, shard.loop
        if not shard.flags.usable(connection, moment):
            return False
        unusual = shard.runs_jobs or shard.job_variable.get() or (not loop and _get_running_loop())
        if unusual and not self._note_borrower():
            return False
        if loop is not None and (task := shard.task_of(loop)) is not None:
            connection.task = ref(task)  # its result or its error may hold the lease
        connection.lease(moment)
        shard.acquires += 1
        self._held.append(connection.conn)
        return True

    def _hand_off_detached(self) -> bool:
        """In custody: give the connection to the oldest waiter, whichever shard that is in."""
        return self._shard.hand_off(self, True)

    def _claim(self) -> bool:
        """Pass from the user to custody. Of any number of callers, one gets True."""
        try:
            self._held.pop()
        except (IndexError, AttributeError):
            return False
        self._connection.task = self._connection.job = None
        return True

    def _count_op(self, change: int) -> None:
        self._ops += change

    def _meta(self, time_left: float | None, moment: float | None = None) -> Any:
        connection = self._connection
        moment = now() if moment is None else moment
        return self._shard.meta_type(
            moment - connection.born,
            moment - connection.idle_since,
            connection.uses,
            connection.generation,
            time_left,
        )

    def _end(self, error: object, commit: bool = True) -> Any:
        """Leave the block, by `error` unless that is None. Gives None, or what a slow path gave."""
        try:
            self._held.pop()  # `_claim`, without the call
        except (IndexError, AttributeError):
            return None
        shard, connection = self._shard, self._connection
        connection.task = connection.job = None
        if error is not None:
            return self._leave(False, error)
        if self._ops or not shard.at_home() or (self._job is not None and self._job.cancelled):
            return self._leave(commit, None)
        if shard.renew is not None:
            try:
                connection.conn = shard.renew(connection.conn)
            except BaseException as failure:
                self._ops += 1  # so that it is closed
                return self._after_commit(failure)
        hook = shard.commit if commit else None
        if hook is not None and (trouble := shard.call(hook, connection.conn)) is not None:
            return self._after_commit(trouble)
        moment = monotonic() + clock.skew  # `now`, without the call
        if not shard.flags.usable(connection, moment):
            return self._return(False, None)
        trouble = None if shard.reset is None else shard.call(shard.reset, connection.conn)
        if trouble is None:
            connection.check_in(moment)
            if shard.stow(self, connection):
                return None
        return self._after_reset(trouble)

    def _release(self) -> Any:
        return self._end(None, False)

    def __del__(self) -> None:
        try:
            if getattr(self, "_connection", None) is not None:
                self._collected()
        except BaseException:  # a signal, before `_collected` could guard itself
            if getattr(self, "_connection", None) is not None:
                self._collected()
            raise

    def _note_borrower(self) -> bool:
        """Record the caller's job, and a `Pool`'s caller's task. False if the job is cancelled."""
        raise NotImplementedError

    # The slow paths. Those of an async lease are coroutines, but for the last.

    def _leave(self, commit: bool, error: object) -> Any:
        """Do the whole return. `error` is what left the block."""
        raise NotImplementedError

    def _return(self, commit: bool, error: object) -> Any:
        """Do all of the return that follows `renew`."""
        raise NotImplementedError

    def _after_commit(self, trouble: Any) -> Any:
        """Finish a return whose `commit` met `trouble`."""
        raise NotImplementedError

    def _after_reset(self, trouble: Any) -> Any:
        """Finish a return whose `reset` is done, or met `trouble`."""
        raise NotImplementedError

    def _collected(self) -> None:
        """Account for a lease that was collected with its connection still in it."""
        raise NotImplementedError


class BlockingLeaseBase(LeaseBase[C, S]):
    __slots__ = ()

    if TYPE_CHECKING:

        def __enter__(self) -> C: ...

    else:
        __enter__ = LeaseBase._enter  # which spares a call

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(kind if error is None else error)

    def release(self) -> None:
        """Give the connection back without committing. A second call does nothing."""
        self._end(None, False)
