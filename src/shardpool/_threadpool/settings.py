"""What a thread pool keeps through a fork: its options, and whether it has ended."""

from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool
from dataclasses import dataclass

from .._runtime.fork import in_forked_child

exiting: list[None] = []  # filled as the interpreter exits, before the pools are closed
in_forked_child(exiting.clear)


@dataclass(slots=True)
class Settings:
    size: int
    name: str
    initializer: Callable[[], object] | None
    max_queue: int | None
    max_tasks: int | None
    copy_context: bool
    # Each of these is only ever set, and a submit reads them under the scheduler's lock.
    closed: bool = False
    broken_by: BaseException | None = None

    def refusal(self) -> RuntimeError:
        """Why no job is accepted, once the pool is closed or the interpreter is exiting."""
        if self.broken_by is not None:
            kind = type(self.broken_by).__name__
            error = BrokenThreadPool(f"{self.name} is not usable: its initializer raised {kind}")
            error.__cause__ = self.broken_by
            return error
        when = "interpreter shutdown" if exiting else "shutdown"
        return RuntimeError(f"cannot schedule new futures after {when}")
