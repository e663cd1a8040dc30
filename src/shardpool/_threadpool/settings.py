"""What a thread pool keeps through a fork: its options, and whether it has ended."""

from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool
from dataclasses import dataclass

from . import registry


@dataclass(slots=True)
class Settings:
    size: int
    name: str
    initializer: Callable[[], object] | None
    max_queue: int | None
    max_tasks: int | None
    # Each of these is only ever set, and a submit reads them under the workers' lock.
    closed: bool = False
    broken_by: BaseException | None = None

    def refusal(self) -> RuntimeError:
        """Why no job is accepted, once the pool is closed or the interpreter is exiting."""
        if self.broken_by is not None:
            kind = type(self.broken_by).__name__
            error = BrokenThreadPool(f"{self.name} is not usable: its initializer raised {kind}")
            error.__cause__ = self.broken_by
            return error
        if registry.exiting:
            return RuntimeError("cannot schedule new futures after interpreter shutdown")
        return RuntimeError("cannot schedule new futures after shutdown")
