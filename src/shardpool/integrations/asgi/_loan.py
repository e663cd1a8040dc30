"""An ASGI request's claim on one pool. Only the request's loop uses it."""

import asyncio
import logging
import time
from typing import Any, Self

from shardpool import AsyncPool, Pool, PoolError
from shardpool.adapters import TaskLease, await_steps
from shardpool.integrations._http import RequestFailed, RequestLoan

from ._client import Client

# Before a commit the loop gets this many turns, within this part of the time held so far.
_MOST_TURNS, _TURNS_SHARE = 32, 0.1

_log = logging.getLogger("shardpool.asgi")


class Abandoned(PoolError):
    """Raised in the application, so that it does not go on as if its work had been saved."""

    def __init__(self) -> None:
        super().__init__("not committed: the request has timed out, or its client has gone")


class AwaitedLoan(RequestLoan):
    """Adds that the request can be abandoned while it runs."""

    def __init__(self, pool: Pool[Any] | AsyncPool[Any], outer: Self | None, client: Client):
        super().__init__(pool, outer)
        self.denied = False  # Being abandoned has cost it a connection, or the right to one.
        self._abandoned = False
        self._client = client
        self._turn = asyncio.Lock()  # Tasks that ask at once share one connection.
        self._held: TaskLease[Any]  # The way to `lease`, while there is one.
        self._held_since = 0.0
        self._committing = False
        self._taking_back: asyncio.Task[None] | None = None

    async def connection(self) -> Any:
        async with self._turn:
            self._client.watch(self.abandon)
            return await await_steps(self.lend())

    async def commit(self, *, release: bool = False) -> None:
        """Commit what was done on the connection, unless the request has been abandoned."""
        if self.lease is None and not self.denied:
            return
        async with self._turn:
            await self._hear_of_timeouts()
            if self.denied:
                raise Abandoned
            if self.lease is None:
                return
            if release:
                await await_steps(self.release())
            else:
                await self._commit()
                self._abandoned = False  # The work is saved, so the response may say so.

    def abandon(self) -> None:
        """Nobody waits for this request's work any more, so none of it may be committed."""
        if not self._abandoned and self.lease is not None:
            self.denied = True
            self._taking_back = asyncio.create_task(self._take_back())
        self._abandoned = True

    async def end(self, error: BaseException | None) -> None:
        self._client.stop_watching()
        await super().end(error or (Abandoned() if self.denied else None))
        if self._taking_back is not None and isinstance(error, Exception | None):
            await asyncio.shield(self._taking_back)

    def _require_wanted(self) -> None:
        super()._require_wanted()
        if self._abandoned:
            self.denied = True
            raise Abandoned

    async def _acquire(self) -> Any:
        self._held, self._held_since = await TaskLease.acquire(self.pool), time.monotonic()
        return self._held.lease

    async def _commit(self) -> None:
        self._committing = True
        try:
            await self._held.commit()
        finally:
            self._committing = False
        if self.denied:
            _log.warning("Committed a request just as it timed out, or as its client left")
            self.denied = False

    async def _give_back(self, error: BaseException | None) -> None:
        if self.lease is not None:
            self.lease = None
            await self._held.end(error)

    async def _hear_of_timeouts(self) -> None:
        """A timeout that fell due while the loop was busy takes some turns to reach us."""
        self._client.read_on()
        now = time.monotonic()
        until = now + (now - self._held_since) * _TURNS_SHARE
        for _ in range(_MOST_TURNS):
            await asyncio.sleep(0)
            if self.denied or time.monotonic() > until:
                return

    async def _take_back(self) -> None:
        """Do not wait for the application, which might commit by itself, if it can be cut off."""
        if self._committing:
            await self._held.cancel()
        elif self.denied and TaskLease.revokes(self.pool):
            await self._give_back(RequestFailed("abandoned"))
