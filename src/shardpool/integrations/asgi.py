"""ASGI middleware that lends each request one connection, from a `Pool` or an `AsyncPool`.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit. Where there can be no commit, it gets an error instead.
- The connection goes back exactly once, when the application returns, raises or is cancelled. That
  is after its background tasks, which may have been given it.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.
- Nothing here blocks the loop, and a request that waits for a connection holds no thread.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import copy_context
from datetime import timedelta
from typing import Any, TypeVar, overload

from shardpool import AsyncPool, Pool, PoolError
from shardpool.adapters import TaskLease
from shardpool.integrations._asgi_loan import Loan
from shardpool.integrations._asgi_response import Receive, Response, Scope, Send
from shardpool.integrations._middleware import KEY, Options, exhaustion

__all__ = ["PoolMiddleware", "connection"]

_C = TypeVar("_C")


class PoolMiddleware:
    """Wraps `app`, so that `await connection(scope)` works inside it.

    Args:
        app: Any ASGI 3 application that runs on asyncio.
        pool: Where the connections come from. Closing it is left to you.
        commit_below: A response with this status or a higher one is a failure, and not committed.
        retry_after: What a 503 tells the client to wait, rounded up to whole seconds.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        pool: Pool[Any] | AsyncPool[Any],
        *,
        commit_below: int = 400,
        retry_after: float | timedelta = 1,
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be an ASGI application, not {type(app).__name__}")
        TaskLease.check(pool)
        self._app = app
        self._pool = pool
        self._options = Options(commit_below, retry_after)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        loan = Loan(self._pool, scope.get(KEY))
        response = Response(loan, receive, send, scope["method"] == "HEAD", self._options)
        request = self._serve(scope, loan, response)
        return await (
            _shielded(request, loan, response) if isinstance(self._pool, Pool) else request
        )

    async def _serve(self, scope: Scope, loan: Loan, response: Response) -> None:
        scope[KEY] = loan  # Not in a copy, as outer middleware reads what the router adds to it.
        try:
            await self._app(scope, response.receive, response.send)
            await response.finish()
        except BaseException as error:
            await loan.end(error)
            if (refusal := exhaustion(error)) is None or (
                response.started and not response.refused
            ):
                raise
            if not response.refused:
                await response.refuse(refusal)
        finally:
            scope[KEY] = loan.outer or loan


async def _shielded(request: Coroutine[Any, Any, None], loan: Loan, response: Response) -> None:
    """Run a request in a task of its own, which is not cancelled once it has a connection.

    A cancellation does not stop the thread that is using the connection, and to close that under
    a running command can crash the process. So the request runs on, and is rolled back.
    """
    context = copy_context()
    task = asyncio.create_task(request, context=context)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        if loan.held is None:
            task.cancel()
            await task
        else:
            response.abandon()
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Unheard.
        raise
    for variable, value in context.items():  # Outer middleware may read them.
        variable.set(value)
    task.result()


@overload
async def connection(scope: Mapping[str, Any]) -> Any: ...
@overload
async def connection(scope: Mapping[str, Any], pool: Pool[_C] | AsyncPool[_C]) -> _C: ...
async def connection(scope: Mapping[str, Any], pool: object = None) -> Any:
    """Return this request's connection, acquiring it if this is the first call.

    `scope` may also be Starlette's `Request`. Under several `PoolMiddleware`s, `pool` says which is
    meant. The default is the innermost.
    """
    if not isinstance(scope, Mapping):
        raise TypeError("connection() takes the ASGI scope, such as request.scope")
    if (kind := scope.get("type", "http")) != "http":
        raise PoolError(
            f"a {kind} would hold its connection for as long as it lasts: "
            "use pool.acquire() for each piece of work"
        )
    return await Loan.find(scope, pool).connection()
