"""How a flow is awaited, and how a task sleeps."""

import asyncio
import types
from asyncio import AbstractEventLoop, _get_running_loop
from collections.abc import Awaitable, Generator
from math import inf
from typing import Any

from ..._engine import now
from ..._runtime.loops.thread import post
from ..runner import Overdue


@types.coroutine
def _resume(coroutine: Any, suspension: object) -> Generator[Any, Any, None]:
    """Await a coroutine that has already run up to its first `suspension`."""
    try:
        while True:
            try:
                yield suspension
            except BaseException as error:
                suspension = coroutine.throw(error)
            else:
                suspension = coroutine.send(None)
    except StopIteration:
        return


async def _resume_until(deadline: float, coroutine: Any, suspension: object) -> None:
    if deadline == inf:
        return await _resume(coroutine, suspension)
    try:
        async with asyncio.timeout(deadline - now()) as scope:
            return await _resume(coroutine, suspension)
    except TimeoutError:
        if scope.expired():
            raise Overdue from None
        raise


async def within(deadline: float, step: Awaitable[None]) -> None:
    steps = step.__await__()
    for suspension in steps:  # most checks never wait, and so arm no timer
        await _resume_until(deadline, steps, suspension)
        return


async def failure_of(trouble: Any, deadline: float = inf) -> BaseException | None:
    """Finish a hook that the hit path began, and give what it raised."""
    if not isinstance(trouble, tuple):
        return trouble  # type: ignore[no-any-return]
    try:
        await _resume_until(deadline, *trouble)
    except BaseException as error:
        return error
    return None


class LoopWaker:
    __slots__ = ("_loop", "_woken", "_sleeper")

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._woken = False  # used only on the loop, like `_sleeper`
        self._sleeper: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if _get_running_loop() is self._loop:
            self._wake()
        else:
            post(self._loop, self._wake)

    def _wake(self) -> None:
        self._woken = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, seconds: float) -> None:
        self._sleeper = sleeper = self._loop.create_future()
        timer = (
            None if self._woken or seconds == inf else self._loop.call_later(seconds, self._wake)
        )
        try:
            if not self._woken:
                await sleeper
        finally:
            self._woken, self._sleeper = False, None
            if timer is not None:
                timer.cancel()
