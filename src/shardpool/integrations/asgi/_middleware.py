"""The middleware, and the functions that an application calls inside it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import copy_context
from datetime import timedelta
from typing import Any, TypeVar, overload

from shardpool import AsyncPool, Pool, PoolError
from shardpool.adapters import TaskLease
from shardpool.integrations._http import KEY, Policy, exhaustion

from ._client import Client, Receive
from ._loan import Abandoned, AwaitedLoan
from ._response import ASGIResponse, Scope, Send

_C = TypeVar("_C")

_log = logging.getLogger("shardpool.asgi")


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
        self._policy = Policy(commit_below, retry_after)
        self._shields = isinstance(pool, Pool) and not TaskLease.revokes(pool)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client = Client(receive)
        loan = AwaitedLoan(self._pool, scope.get(KEY), client)
        response = ASGIResponse(loan, client, send, scope["method"] == "HEAD", self._policy)
        request = self._serve(scope, client, loan, response)
        return await (_shielded(request, loan, response) if self._shields else request)

    async def _serve(
        self, scope: Scope, client: Client, loan: AwaitedLoan, response: ASGIResponse
    ) -> None:
        scope[KEY] = loan  # Not in a copy, as outer middleware reads what the router adds to it.
        try:
            await self._app(scope, client.receive, response.send)
            await response.finish()
        except BaseException as error:
            await loan.end(error)
            if loan.denied and isinstance(error, Exception):  # Losing its connection stops it.
                _log.warning(
                    "Rolled back a request that had timed out, or whose client had gone",
                    exc_info=not isinstance(error, Abandoned),
                )
                await response.answer_nobody()
            elif (refusal := exhaustion(error)) is None or (
                response.started and not response.refused
            ):
                raise
            elif not response.refused:
                await response.refuse(refusal)
        finally:
            scope[KEY] = loan.outer or loan


async def _shielded(
    request: Coroutine[Any, Any, None], loan: AwaitedLoan, response: ASGIResponse
) -> None:
    """Run a request in a task of its own, which is not cancelled once it has a connection.

    This is for a manager with no `renew`. A cancellation does not stop the thread that is using the
    connection, and nothing else can either. So the request runs on, and is then rolled back.
    """
    context = copy_context()
    task = asyncio.create_task(request, context=context)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        if loan.lease is None:
            task.cancel()
            await task
        else:
            response.cut_off()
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
    """Return this request's connection, acquiring one if it holds none.

    `scope` may also be Starlette's `Request`. Under several `PoolMiddleware`s, `pool` says which is
    meant. The default is the innermost.
    """
    return await _loan(scope, pool).connection()


async def release(scope: Mapping[str, Any], pool: Pool[Any] | AsyncPool[Any] | None = None) -> None:
    """Commit this request's work so far and return its connection, as before slow work.

    A later `connection()` takes another. If the commit fails, the connection goes back all the
    same, and the error is raised. `scope` and `pool` are as for `connection`.
    """
    await _loan(scope, pool).commit(release=True)


def _loan(scope: Mapping[str, Any], pool: object) -> AwaitedLoan:
    if not isinstance(scope, Mapping):
        raise TypeError("pass the ASGI scope, such as request.scope")
    if (kind := scope.get("type", "http")) != "http":
        raise PoolError(
            f"a {kind} would hold its connection for as long as it lasts: "
            "use pool.acquire() for each piece of work"
        )
    return AwaitedLoan.find(scope, pool)
