"""How a coroutine uses a `Pool`: it awaits its turn, and helper threads call the manager."""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from ..._engine import Waker
from ..._runtime.helpers import on_helper
from ..._runtime.steps import run_steps
from ..._runtime.tls import recover_from_tls
from ..loops.awaiting import LoopWaker
from ..runner import Flow
from .runner import ThreadRunner

T = TypeVar("T")


def begin(runner: ThreadRunner, kind: str, call: Callable[..., T], *args: object) -> Future[T]:
    """Start a call on a helper thread, in the caller's context. It cannot be cancelled."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = copy_context()

    def make_call() -> None:
        try:
            future.set_result(context.run(call, *args))
        except BaseException as error:
            recover_from_tls(error)
            future.set_exception(error)

    on_helper(runner.job_name(kind), make_call)
    return future


class FromLoop:
    """Runs a flow of a `Pool` in a task. Each step is a wait, or the future of a helper's call."""

    def __init__(self, runner: ThreadRunner) -> None:
        self._runner, self.state = runner, runner.state
        self.hooks = copy.copy(runner.hooks)
        if (recycle := runner.hooks.recycle) is not None:
            self.hooks.recycle = partial(begin, runner, "check", recycle)

    def __getattr__(self, name: str) -> Any:
        """In all else it is the pool's own runner."""
        return getattr(self._runner, name)

    async def run(self, flow: Flow[T]) -> T:
        """A signal is the loop's concern, as in an `AsyncPool`, so no step waits for the shield."""
        advance: Callable[[], Any] = partial(flow.send, None)
        while True:
            try:
                step = self.state.lock.unshielded(advance)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                result = await (asyncio.wrap_future(step) if isinstance(step, Future) else step)
            except BaseException as error:
                if isinstance(step, Future) and not step.done():
                    # The helper still has the connection, so it must be the one to give that up.
                    step.add_done_callback(lambda _: flow.close())
                    raise
                advance = partial(flow.throw, error)
            else:
                advance = partial(flow.send, result)

    def waker(self) -> Waker:
        return LoopWaker(asyncio.get_running_loop())

    def step(self, flow: Flow[None]) -> Future[None]:
        return begin(self._runner, "check", run_steps, flow)
