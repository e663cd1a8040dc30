"""What a flow is, and what it needs from the runner that runs it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator
from inspect import iscoroutinefunction
from threading import get_ident, main_thread
from typing import Any, TypeVar

from ..._config import Config
from ..._engine import Waker, now
from ..._errors import safe_text
from ..._events import Event, EventKind
from ..._manager import PLAIN_HOOKS, AsyncManager, Manager, has_fast_path, override
from ..._runtime import stacks
from ..._runtime.tls import recover_from_tls
from ..connection import Mobility
from ..lock import put_off
from ..shard import Shard
from ..state import PoolState
from ..waiter import Completion

T = TypeVar("T")

Flow = Generator[Any, Any, T]
"""A procedure written once for threads and coroutines.

It yields each call that may block, as in `conn = yield manager.connect()`. With a sync manager the
call is over by then, and the runner sends its result straight back. With an async one the runner
awaits it first. Handlers for cancellation never yield, so a second cancellation cannot hurt.
"""

log = logging.getLogger("shardpool")


class Hooks:
    """A manager's methods. Those that would do nothing are None."""

    def __init__(self, manager: Manager[Any] | AsyncManager[Any]) -> None:
        self.manager: Any = manager
        self.recycle = override(manager, "recycle")
        self.renew = override(manager, "renew")
        self.commit = override(manager, "commit")
        self.reset = override(manager, "reset")
        self.cancel = override(manager, "cancel")
        self.fast_path = manager.fast_path if has_fast_path(manager) else None


class Runner(ABC):
    """Runs one pool's flows in one process, by blocking or by awaiting."""

    state: PoolState
    hooks: Hooks
    mobility: Mobility

    @property
    def config(self) -> Config:
        return self.state.registry.config

    @abstractmethod
    def prepare(self) -> None:
        """Before a call that may dial: join the pool's budget, and see to its `min_total`."""

    @abstractmethod
    def waker(self) -> Waker:
        """A waker for the calling thread or task."""

    @abstractmethod
    def step(self, flow: Flow[None]) -> Any:
        """A step that runs a whole flow."""

    @abstractmethod
    def within(self, deadline: float, step: Any) -> Any:
        """The same step, cut short with `Overdue` at the deadline if it can be."""

    @abstractmethod
    def shut(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        """Close the pool's state, with these arguments, and stop the timers."""

    @abstractmethod
    def before_wait(self, shard: Shard | None, waker: Waker) -> float:
        """Help along what a caller is about to wait for. Gives the longest that it may sleep."""

    @abstractmethod
    def run_owner_jobs(self, shard: Shard) -> None:
        """If the caller owns `shard`, do the work that only it may do."""

    def start_later(self, kind: str, shard: Any, job: Flow[None]) -> None:
        """From a transition: have a job run in the background, where `shard` allows."""
        raise NotImplementedError

    @abstractmethod
    def longest_holder(self) -> object:
        """Who has held a connection longest, for a message; None if nobody holds one."""


class Overdue(Exception):
    """A check was cut short by its acquire's deadline."""


def report(runner: Runner, what: str, error: BaseException, level: int = logging.WARNING) -> None:
    """Deal with an error that no caller will see, on the thread that met it, and log it.

    The log has its type, the application's line that led to it, and its text where that is known
    to hold no secret. Handlers find the error itself in `record.error`.
    """
    recover_from_tls(error)
    detail = type(error).__name__
    if call := stacks.innermost(calls := stacks.of_error(error)) or next(iter(calls), None):
        detail += f" at {call.file}:{call.line}, in {call.function}"
    if text := safe_text(error):
        detail += f": {text}"
    if isinstance(error, TypeError | AttributeError | NameError):  # a bug, not a bad connection
        level = logging.WARNING
        hook = getattr(runner.hooks.manager, what, None) if runner.mobility.on_loops else None
        if hook and what not in PLAIN_HOOKS and not iscoroutinefunction(hook):
            detail += "; should it be `async def`?"
    log.log(
        level, "pool %r: %s raised %s", runner.config.name, what, detail, extra={"error": error}
    )


def ask(runner: Runner, hook: str, *args: object) -> object:
    """Put a question to the manager. One that raises has said no."""
    try:
        answer = getattr(runner.hooks.manager, hook)(*args)
        return answer if type(answer) in (str, int) else bool(answer)
    except Exception as failure:
        report(runner, hook, failure)
        return False


def announce(
    runner: Runner,
    kind: EventKind,
    *,
    since: float,
    reason: str | None = None,
    error: BaseException | None = None,
) -> None:
    """Tell `on_event`, if there is one, of something that began at `since`."""
    if runner.config.on_event is not None and not runner.state.lock.defunct():
        event = Event(kind, runner.config.name, now() - since, reason, error)
        if not put_off(_deliver, runner, event):  # a finalizer can end a job inside the lock
            _deliver(runner, event)


def _deliver(runner: Runner, event: Event) -> None:
    assert runner.config.on_event is not None
    try:
        runner.config.on_event(event)
    except KeyboardInterrupt:
        raise
    except BaseException as failure:
        if isinstance(failure, SystemExit) and get_ident() == main_thread().ident:
            raise  # it may be a signal handler's
        report(runner, "on_event", failure)


def log_reports(runner: Runner) -> None:
    """Log and announce what transitions have learned of the backend."""
    queue = runner.state.backend.reports
    while queue:
        try:
            entry = queue.popleft()
        except IndexError:
            return
        log.warning("pool %r: %s", runner.config.name, entry.text, extra={"error": entry.error})
        if entry.state == "healthy":
            announce(runner, "backend_up", since=entry.since)
        elif entry.state is not None:
            announce(runner, "backend_down", since=now(), reason=entry.state, error=entry.error)


def wait_for(
    runner: Runner, shard: Shard | None, completion: Completion, deadline: float
) -> Flow[bool]:
    """Wait for background work, and say whether it finished in time."""
    while True:
        longest = runner.before_wait(shard, completion.waker)
        if not completion.pending:
            return True
        if (left := deadline - now()) <= 0:
            return False
        yield completion.waker.wait(min(left, longest))
