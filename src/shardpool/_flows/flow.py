"""What a flow is, and what it needs from the driver that runs it."""

import logging
from collections.abc import Generator
from inspect import iscoroutinefunction
from traceback import walk_tb
from typing import Any, Protocol, TypeVar

from .._config import Config
from .._engine import now
from .._manager import PLAIN_HOOKS, AsyncManager, Manager, override
from .._runtime.tls import recover_from_tls
from .._state.idle import Mobility
from .._state.pool_state import Core
from .._state.records import Bell, Outcome, Shard

T = TypeVar("T")

Flow = Generator[Any, Any, T]
"""A procedure written once for threads and coroutines.

It yields each call that may block, as in `conn = yield manager.connect()`. With a sync manager the
call is over by then, and the driver sends its result straight back. With an async one the driver
awaits it first. Handlers for cancellation never yield, so a second cancellation cannot hurt.
"""

log = logging.getLogger("shardpool")


class Hooks:
    """A manager's methods. Those that would do nothing are None."""

    def __init__(self, manager: Manager[Any] | AsyncManager[Any]) -> None:
        self.manager: Any = manager
        self.recycle = override(manager, "recycle")
        self.commit = override(manager, "commit")
        self.reset = override(manager, "reset")


class Driver(Protocol):
    config: Config
    core: Core
    hooks: Hooks
    mobility: Mobility

    def bell(self) -> Bell:
        """A bell for the calling thread or task."""

    def step(self, flow: Flow[None]) -> Any:
        """A step that runs a whole flow."""

    def within(self, deadline: float, step: Any) -> Any:
        """The same step, cut short with `Overdue` at the deadline if it can be."""

    def shut(self, own: Shard | None, prompt: Outcome | None, whole: Outcome | None) -> None:
        """Close the core, with these arguments, and stop the timers."""

    def do_chores(self, shard: Any, bell: Bell | None = None) -> None:
        """If the caller owns `shard`, do the work that only it may do. More work rings `bell`."""


class Overdue(Exception):
    """A check was cut short by its acquire's deadline."""


def report(driver: Driver, what: str, error: BaseException, level: int = logging.WARNING) -> None:
    """Deal with an error that no caller will see, on the thread that met it, and log it.

    Its text may hold a password, so only its type and place are shown. Handlers find it in
    `record.error`.
    """
    recover_from_tls(error)
    detail = type(error).__name__
    for frame, line in list(walk_tb(error.__traceback__))[-1:]:
        detail += f" at {frame.f_code.co_filename}:{line}"
    if isinstance(error, TypeError | AttributeError | NameError):  # a bug, not a bad connection
        level = logging.WARNING
        hook = getattr(driver.hooks.manager, what, None) if driver.mobility.on_loops else None
        if hook and what not in PLAIN_HOOKS and not iscoroutinefunction(hook):
            detail += "; should it be `async def`?"
    log.log(
        level, "pool %r: %s raised %s", driver.config.name, what, detail, extra={"error": error}
    )


def wait_for(driver: Driver, shard: Shard | None, outcome: Outcome, deadline: float) -> Flow[bool]:
    """Wait for background work, and say whether it finished in time."""
    while True:
        if shard is not None:
            driver.do_chores(shard, outcome.bell)
        if not outcome.pending:
            return True
        if (left := deadline - now()) <= 0:
            return False
        yield outcome.bell.wait(left)
