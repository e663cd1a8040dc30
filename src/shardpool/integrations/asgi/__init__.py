"""ASGI middleware that lends each request one connection, from a `Pool` or an `AsyncPool`.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit. Where there can be no commit, it gets an error instead.
- A request that has timed out, wherever the timeout is, or whose client has gone, is rolled back.
- Otherwise the connection goes back at `release`, or when the application returns or raises. That
  is after its background tasks, which may have been given it.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.
- Nothing here blocks the loop, and a request that waits for a connection holds no thread.
"""

from ._middleware import PoolMiddleware, connection, release

__all__ = ["PoolMiddleware", "connection", "release"]
