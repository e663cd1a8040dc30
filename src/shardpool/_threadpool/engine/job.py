"""The fields of a thread pool's future, under the names that `concurrent.futures` reads.

The C twin makes the lock and the two lists only when one is asked for, and from then on counts the
job as watched. Until then nobody can hold the lock or be waiting, so the job may start and finish
without it. Here every job is watched from the first.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from ..._engine import now
from .batch import Tally

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class JobBase:
    """Once it is watched, `_condition` guards every write but those to `watchers`."""

    new_lock: ClassVar[Callable[[], Any]]

    def __init__(self, owner: Any, /, *call: Any) -> None:
        """`call` is a function, its `args` and its `kwargs`, or nothing for a bare future."""
        self._owner = owner
        self._call: Call | None = call or None
        self.since = now()  # its place in line
        self.scope: Any = None  # what it is cancelled with; set before it is queued
        self._state = "PENDING"
        self._result: Any = None
        self._exception: BaseException | None = None
        self._condition = type(self).new_lock()
        self.watchers: list[Any] = []
        self._done_callbacks: list[Any] = []

    @property
    def unstarted(self) -> bool:
        """Whether its call is yet to be taken."""
        return self._call is not None

    @property
    def ended(self) -> bool:
        """Whether it is done, and a task of its that was cancelled has ended too."""
        return self._state in ("FINISHED", "CANCELLED_AND_NOTIFIED")

    def take_call(self) -> Call | None:
        """Only the first to ask gets it. Hold the lock."""
        call, self._call = self._call, None
        return call

    def run_unwatched(self, thread: Tally, /) -> bool:
        """Unless it is watched or started: run it as `JobFuture.run` would, and return True."""
        return False
