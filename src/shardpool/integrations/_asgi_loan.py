"""An ASGI request's claim on one pool. Only the request's loop uses it, so nothing is locked."""

import asyncio
from functools import cached_property
from typing import Any

from shardpool import AsyncPool, Pool
from shardpool.adapters import TaskLease
from shardpool.integrations._middleware import EXHAUSTED, BaseLoan


class Loan(BaseLoan[Pool[Any] | AsyncPool[Any]]):
    held: TaskLease[Any] | None = None

    @cached_property
    def _acquiring(self) -> asyncio.Lock:
        """Tasks that ask at once share one connection."""
        return asyncio.Lock()

    async def connection(self) -> Any:
        async with self._acquiring:
            self.require_running()
            if self.held is None:
                await self._acquire()
            assert self.held is not None
            return self.held.lease.conn

    async def _acquire(self) -> None:
        self.refusal = None
        try:
            self.held = await TaskLease.acquire(self.pool)
        except EXHAUSTED as error:
            self.refusal = error
            raise
        if self.over:  # The request left this task behind.
            await self.end(None)
            self.require_running()

    async def end(self, error: BaseException | None) -> None:
        held, self.held, self.refusal, self.over = self.held, None, None, True
        if held is not None:
            await held.end(error)
