"""What the adapters of an `AsyncPool` share, for the places where their hosts cannot wait."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import shardpool
from shardpool import AsyncLease, AsyncPool


def drop(lease: AsyncLease[Any]) -> None:
    """End a lease at once, even from a finalizer or with no loop. Its own loop does the close."""
    _begin(lease.__aexit__(GeneratorExit, GeneratorExit(), None))


def close_soon(pool: AsyncPool[Any]) -> None:
    """Close a pool from a plain function, and leave each loop to close its connections."""
    if asyncio._get_running_loop() is None:
        shardpool.run(pool.close(wait=0))
    else:
        _begin(pool.close(wait=0))


def _begin(step: Coroutine[Any, Any, object]) -> None:
    """Run a call of the pool's up to its first wait. By then it has decided everything."""
    with closing(step), suppress(StopIteration):
        step.send(None)


@contextmanager
def shutdown_of(descriptor: int | None) -> Iterator[Callable[[int], None]]:
    """Give a socket's `shutdown`, which needs no loop and ignores errors.

    It acts on a duplicate, because a driver may close its descriptor and the number is reused.
    """
    duplicate = None

    def shutdown(how: int) -> None:
        if duplicate is not None:
            with suppress(OSError):
                duplicate.shutdown(how)

    with ExitStack() as stack:
        if descriptor is not None:
            with suppress(OSError):
                duplicate = stack.enter_context(socket.socket(fileno=socket.dup(descriptor)))
        yield shutdown
