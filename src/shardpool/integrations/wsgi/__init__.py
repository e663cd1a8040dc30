"""WSGI middleware that lends each request one connection, from first use to the response's end.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit. Where there can be no commit, it gets an error instead.
- The connection goes back at `release`, or after the application's `close()`: when the body ends,
  fails, is closed or is dropped, on whichever thread that happens.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.

One thread at a time drives a request, as WSGI has it, so nothing here is locked.
"""

from ._middleware import PoolMiddleware, connection, release

__all__ = ["PoolMiddleware", "connection", "release"]
