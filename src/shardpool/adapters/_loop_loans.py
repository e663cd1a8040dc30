"""For adapters of an `AsyncPool`: loops that close with loans out, and hosts that cannot wait."""

import asyncio
import socket
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, suppress
from contextvars import Context
from typing import Any

from .._pools.loops.pool import AsyncLease, AsyncPool
from .._runtime.fork import PerProcess
from .._runtime.loops.run import run
from ._any_driver import shutdown_of

_RENEWAL = 60.0
"""Seconds for which a loop keeps the timer of a pool that has been dropped."""


class LoopLoans(PerProcess[dict[Any, Any]]):
    """Calling it gives the table of what is lent. Each value has a `loop`, from `running_loop()`.

    A borrower adds its entry, and whoever pops that ends the lease. The dict's own lock guards
    those single steps.

    Args:
        closed: A method, held weakly, which gets each of those loops as it closes. The only sign
            of that is that the loop drops its timers, so the call comes from a finalizer.
    """

    def __init__(self, closed: Callable[[AbstractEventLoop], object]) -> None:
        super().__init__(dict)
        self._closed = weakref.WeakMethod(closed)
        # The ids of loops. Each is added on its loop, and removed once that has closed.
        self._watched = PerProcess(set[int])

    def running_loop(self) -> AbstractEventLoop:
        """Give the running loop, and watch it."""
        loop = asyncio.get_running_loop()
        if id(loop) not in (watched := self._watched()):
            watched.add(id(loop))
            _ClosingSign(self._closed, self._watched, loop).renew()
        return loop

    def take(
        self, loop: AbstractEventLoop, spare: Callable[[Any], bool] = lambda loan: False
    ) -> Iterator[tuple[Any, Any]]:
        """Remove the entries of `loop` one at a time, and give each."""
        for key, loan in self().copy().items():
            if loan.loop is loop and not spare(loan) and self().pop(key, None) is not None:
                yield key, loan


class _ClosingSign:
    """Only its loop's timer refers to it."""

    def __init__(self, closed: Any, watched: PerProcess[set[int]], loop: AbstractEventLoop) -> None:
        self._closed, self._watched, self._loop = closed, watched, loop

    def renew(self) -> None:
        if self._closed() is not None:
            self._loop.call_later(_RENEWAL, self.renew, context=Context())

    def __del__(self) -> None:
        if (closed := self._closed()) is not None:
            self._watched().discard(id(self._loop))
            closed(self._loop)


def drop(lease: AsyncLease[Any], *, shut_down: int | None = None) -> None:
    """End a lease at once, even from a finalizer or with no loop. Its own loop does the close.

    If that loop has closed, give the connection's socket as `shut_down`, to end the session.
    """
    shutdown_of(shut_down)(socket.SHUT_RDWR)
    _begin(lease.__aexit__(GeneratorExit, GeneratorExit(), None))


def close_soon(pool: AsyncPool[Any]) -> None:
    """Close a pool from a plain function, and leave each loop to close its connections."""
    if asyncio._get_running_loop() is None:
        run(pool.close(wait=0))
    else:
        _begin(pool.close(wait=0))


def _begin(step: Coroutine[Any, Any, object]) -> None:
    """Run a call of the pool's up to its first wait. By then it has decided everything."""
    with closing(step), suppress(StopIteration):
        step.send(None)
