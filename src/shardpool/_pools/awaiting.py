"""The driver of `AsyncPool`: it runs flows by awaiting, and jobs as tasks on their shard's loop."""

import asyncio
import types
from asyncio import AbstractEventLoop, _get_running_loop
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextvars import Context
from math import inf
from typing import Any, TypeVar

from .._engine import now
from .._flows.flow import Flow, Overdue
from .._flows.returns import CLOSE_WAIT
from .._runtime.loops import current_companion_loop, shared_loop
from .._runtime.ticker import Ticker, post
from .runner import BaseDriver, DrivenShard

T = TypeVar("T")


async def drive(flow: Flow[T]) -> T:
    """Run a flow, awaiting each of its steps."""
    try:
        step = flow.send(None)
        while True:
            try:
                result = await step
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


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


async def failure_of(trouble: Any, deadline: float = inf) -> BaseException | None:
    """Finish a hook that the hit path began, and give what it raised."""
    if not isinstance(trouble, tuple):
        return trouble  # type: ignore[no-any-return]
    try:
        await _resume_until(deadline, *trouble)
    except BaseException as error:
        return error
    return None


class LoopBell:
    __slots__ = ("_loop", "_rung", "_sleeper")

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._rung = False  # used only on the loop, like `_sleeper`
        self._sleeper: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if _get_running_loop() is self._loop:
            self._wake()
        else:
            post(self._loop, self._wake)

    def _wake(self) -> None:
        self._rung = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, seconds: float) -> None:
        self._sleeper = sleeper = self._loop.create_future()
        timer = None if self._rung or seconds == inf else self._loop.call_later(seconds, self._wake)
        try:
            if not self._rung:
                await sleeper
        finally:
            self._rung, self._sleeper = False, None
            if timer is not None:
                timer.cancel()


class _FinishingTask(asyncio.Task[None]):
    """Gets a moment to finish when `asyncio.run` ends, which stops its loop and cancels all."""

    def cancel(self, msg: Any = None) -> bool:
        if self.done() or self.get_loop().is_running():
            return super().cancel(msg)
        timer = self.get_loop().call_later(CLOSE_WAIT, super().cancel, msg)
        self.add_done_callback(lambda _: timer.cancel())
        return True


class LoopShard(DrivenShard):
    driver: "AwaitingDriver"
    loop: AbstractEventLoop

    def __init__(self, driver: "AwaitingDriver", lease_type: type[Any], loop: AbstractEventLoop):
        super().__init__(driver, lease_type, loop)
        self.sentinel = self._retire_at_shutdown()
        try:
            self.sentinel.asend(None).send(None)  # the loop now knows of it
        except StopIteration:
            pass

    def tick(self) -> None:
        self.driver.core.reap(self)
        self.stop_ticker_if_done()

    def stop_ticker(self) -> None:
        """Stop it once no work is left, as its timer is how we learn that the loop has closed."""
        post(self.loop, self.stop_ticker_if_done)

    def stop_ticker_if_done(self) -> None:
        driver = self.driver
        if driver.core.closed and not (self.size or self.unstarted or self.loop in driver.tasks):
            super().stop_ticker()

    def check_loop(self) -> None:
        """If the loop has been closed, settle the books for all that it will never do."""
        if self.loop.is_closed():
            self.driver.shards.pop(self.loop, None)
            self.driver.retire(self, dead=True)
            for task, job in self.driver.tasks.pop(self.loop, {}).items():
                task._log_destroy_pending = False  # type: ignore[attr-defined]
                job.close()

    async def _retire_at_shutdown(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if not self.driver.core.guard.defunct():
                self.driver.retire(self, dead=False)
                await self._finish_jobs()

    async def _finish_jobs(self) -> None:
        while True:
            while self.unstarted:  # another thread is about to post one
                await asyncio.sleep(0.001)
            await asyncio.sleep(0)  # jobs that were posted become tasks
            if not (tasks := list(self.driver.tasks.get(self.loop, ()))):
                return
            if finishing := [task for task in tasks if isinstance(task, _FinishingTask)]:
                await asyncio.wait(finishing, timeout=CLOSE_WAIT)
            for task in tasks:
                task.cancel()
            if (await asyncio.wait(tasks, timeout=CLOSE_WAIT))[1]:
                return


class AwaitingDriver(BaseDriver):
    aborts = (GeneratorExit, asyncio.CancelledError)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Keyed by loop, which runs on one thread at a time. Each key is written on that loop,
        # or after it has closed.
        self.shards: dict[AbstractEventLoop, LoopShard] = {}
        self.tasks: dict[AbstractEventLoop, dict[asyncio.Task[None], Flow[None]]] = {}

    def current_shard(self) -> LoopShard | None:
        loop = _get_running_loop() or current_companion_loop()
        return None if loop is None else self.shards.get(loop)

    def new_shard(self, lease_type: type[Any], loop: AbstractEventLoop) -> LoopShard:
        if self.core.closed or self.core.guard.defunct():
            raise self.core.closed_error()
        shard = self.shards[loop] = LoopShard(self, lease_type, loop)
        shard.ticker = Ticker(loop, self.config.reap_interval, shard.tick, shard.check_loop)
        self.enrol(shard)
        return shard

    def bell(self) -> LoopBell:
        return LoopBell(asyncio.get_running_loop())

    def step(self, flow: Flow[None]) -> Awaitable[None]:
        return drive(flow)

    async def within(self, deadline: float, step: Awaitable[None]) -> None:
        steps = step.__await__()
        for suspension in steps:  # most checks never wait, and so arm no timer
            await _resume_until(deadline, steps, suspension)
            return

    def launch(self, kind: str, shard: LoopShard | None, job: Flow[None]) -> None:
        loop = shared_loop() if shard is None else shard.loop
        # If the loop closes before it gets to the job, dropping the job closes it. One that closes
        # during the post keeps the job in its queue for good, so look again.
        if not post(loop, self._spawn, loop, kind, job) or loop.is_closed():
            job.close()
            if shard is not None and not shard.ended:
                shard.check_loop()

    def do_chores(self, shard: LoopShard, bell: Any = None) -> None:
        """There are none: a loop can always be given work."""

    def _spawn(self, loop: AbstractEventLoop, kind: str, job: Flow[None]) -> None:
        task_type = asyncio.Task if kind == "dial" else _FinishingTask
        name = f"shardpool-{self.config.name}-{kind}"
        task = task_type(drive(job), loop=loop, name=name, context=Context())
        self.tasks.setdefault(loop, {})[task] = job
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        loop = task.get_loop()
        job = self.tasks[loop].pop(task)
        if not self.tasks[loop]:
            del self.tasks[loop]
        job.close()  # in case the task was cancelled before it began
        if (shard := self.shards.get(loop)) is not None:
            shard.stop_ticker_if_done()
