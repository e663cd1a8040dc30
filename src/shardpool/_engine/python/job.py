"""The fields of a thread pool's future, under the names that `concurrent.futures` reads.

The C twin makes the lock and the two lists only when one is asked for, and from then on counts the
job as watched. Until then nobody can hold the lock or be waiting, so the job may start and finish
without it. Here every job is watched from the first.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from .batch import Tally

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class JobBase:
    """Once it is watched, `_condition` guards every write but those to `ticket` and `_waiters`."""

    new_lock: ClassVar[Callable[[], Any]]

    def __init__(self, owner: Any, /, *call: Any) -> None:
        """`call` is a function, its `args` and its `kwargs`, or nothing for a bare future."""
        self._owner = owner
        self._call: Call | None = call or None
        self.ticket = 0  # its place in line, set before it is queued
        self._state = "PENDING"
        self._result: Any = None
        self._exception: BaseException | None = None
        self._condition = type(self).new_lock()
        self._waiters: list[Any] = []
        self._done_callbacks: list[Any] = []

    @property
    def unstarted(self) -> bool:
        """Whether its call is yet to be taken."""
        return self._call is not None

    def take_call(self) -> Call | None:
        """Only the first to ask gets it. Hold the lock."""
        call, self._call = self._call, None
        return call

    def settle(self, outcome: Any, raised: bool, /) -> None:
        """Finish the running job, whose call has raised or has returned a coroutine."""
        raise NotImplementedError

    def run_unwatched(self, tally: Tally, /) -> bool:
        """Unless it is watched or started: run it, count that, and return True.

        It ends in `settle` if need be, or in `set_result` if it has come to be watched meanwhile.
        """
        return False
