"""The runner of `AsyncPool`: it runs flows by awaiting, and jobs as tasks on their shard's loop.

A loop owns its shard, through the shard's timer, and the pool refers to it weakly. So a loop that
is dropped can be collected, although its connections refer to it.
"""

import asyncio
from asyncio import AbstractEventLoop, _get_running_loop
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from contextvars import Context
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from math import inf
from typing import Any
from weakref import ref

from ..._core.shard import AnyLease, Shard
from ..._core.waiter import CLOSE_WAIT, Dial
from ..._engine import forget_shards, now
from ..._engine.waker import Waker
from ..._runtime.loops.companions import Claim, current_companion_loop, shared_claim
from ..._runtime.loops.thread import add_user, post
from ..._runtime.loops.ticker import Ticker
from ..._runtime.steps import await_steps
from ..._runtime.threads import unless_short
from ..flows.jobs import JobRunner
from ..runner import Flow
from ..shard import PoolShard
from .awaiting import LoopWaker, within

STALLED = 0.02
"""Seconds after which a job that a stopped loop has not begun is taken over by a waiter's loop."""


class _FinishingTask(asyncio.Task[None]):
    """Gets a moment to finish when its loop ends, which cancels all: even one yet to begin."""

    def cancel(self, msg: Any = None) -> bool:
        if self.done() or (self.get_loop().is_running() and self._has_begun()):
            return super().cancel(msg)
        timer = self.get_loop().call_later(CLOSE_WAIT, super().cancel, msg)
        self.add_done_callback(lambda _: timer.cancel())
        return True

    def _has_begun(self) -> bool:
        return getcoroutinestate(self.get_coro()) != CORO_CREATED  # type: ignore[arg-type]


def _spawn_on_shared(claim: Claim, name: str, job: Flow[None]) -> None:
    claim.loop.create_task(await_steps(job), name=name).add_done_callback(lambda _: job.close())


class LoopShard(PoolShard):
    runner: "LoopRunner"
    loop: AbstractEventLoop

    def __init__(self, runner: "LoopRunner", lease_type: type[AnyLease], loop: AbstractEventLoop):
        super().__init__(runner, lease_type, loop)
        # A job's way to its end. Each change to these three is one atomic call, by any thread.
        self.unposted: list[None] = []  # as its length, the jobs that a transition has decided on
        self.posted: dict[Flow[None], tuple[str, float]] = {}  # whoever pops one answers for it
        self.running: dict[Flow[None], tuple[str, float, asyncio.Task[None]]] = {}
        self.dead = False  # its loop is closed, or collected; set once, by any thread
        self.watching = False  # a look for stalled jobs is due; used only on the loop
        self.sentinel = self._retire_at_shutdown()
        with suppress(StopIteration):
            self.sentinel.asend(None).send(None)  # the loop now knows of it

    @property
    def needs_loop(self) -> bool:
        """A lease may outlive its thread, and can end only on its loop."""
        return self.size > self.idle_count

    def post_job(self, kind: str, job: Flow[None]) -> None:
        self.posted[job] = kind, now()
        # A loop that closes during the post keeps the call in its queue for good, so look again.
        if self.dead or not post(self.loop, self._begin, job) or self.loop.is_closed():
            self.die()

    def _begin(self, job: Flow[None]) -> None:
        if (posted := self.posted.pop(job, None)) is not None:
            task_type = asyncio.Task if posted[0] == "dial" else _FinishingTask
            name = self.runner.job_name(posted[0])
            task = task_type(await_steps(job), loop=self.loop, name=name, context=Context())
            self.running[job] = *posted, task
            task.add_done_callback(partial(self._end, job))

    def _end(self, job: Flow[None], _: object) -> None:
        self.running.pop(job, None)
        job.close()  # in case the task was cancelled before it began
        self._stop_if_done()

    def cancel_job(self, job: Flow[None]) -> None:
        if running := self.running.get(job):
            running[2].cancel()

    def tick(self) -> None:
        self.runner.state.reap(self)
        self._stop_if_done()

    def stop_ticker(self) -> None:
        """Stop it once no work is left, as its timer is how we learn that the loop has gone."""
        post(self.loop, self._stop_if_done)

    def _stop_if_done(self) -> None:
        busy = self.size or self.unposted or self.posted or self.running
        if self.runner.state.closed and not busy:
            self.runner.forget(self)
            super().stop_ticker()

    def die(self) -> None:
        """Settle the books for all that the loop will never do."""
        if not self.dead:
            self.dead = True
            self.runner.forget(self)
            self.runner.state.end_shard(self, True)
        for job in self.posted.copy():
            if self.posted.pop(job, None):
                job.close()
        for job in self.running.copy():
            if running := self.running.pop(job, None):
                running[2]._log_destroy_pending = False  # type: ignore[attr-defined]
                if running[0] == "dial":  # so that the driver closes the socket that it has opened
                    with suppress(Exception):
                        running[2].get_coro().close()
                job.close()

    def watch_stopped_loops(self) -> None:
        """While callers wait at a limit, free the places that loops which are not running hold."""
        self.watching = bool(self.waiting)
        if self.watching:
            self.loop.call_later(STALLED, self._look_at_stopped_loops, context=Context())

    def _look_at_stopped_loops(self) -> None:
        state = self.runner.state
        held_back = state.limiter.cap or state.limiter.room <= 0 or state.backend.paced
        for other in self.runner.shards() if held_back else ():
            if not other.loop.is_running():
                self._take_over(other)
        self.watch_stopped_loops()

    def _take_over(self, other: "LoopShard") -> None:
        for job, (kind, since) in other.posted.copy().items():
            due = now() - since >= (CLOSE_WAIT if kind == "dial" else STALLED)
            if not due or kind == "return" or other.posted.pop(job, None) is None:
                continue
            if kind == "dial":
                job.close()
            else:
                self.post_job(kind, job)
        for job, (kind, since, _) in other.running.copy().items():
            if kind == "close" and now() - since >= CLOSE_WAIT:
                with suppress(ValueError):  # the loop has just taken it up again
                    job.close()  # `disconnect` has begun, and goes on when its loop does

    async def _retire_at_shutdown(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if not self.lock.defunct() and self.loop is _get_running_loop():
                self.runner.state.end_shard(self, False)
                await self._finish_jobs()

    async def _finish_jobs(self) -> None:
        while True:
            while self.unposted:  # another thread is about to post one
                await asyncio.sleep(0.001)
            await asyncio.sleep(0)  # jobs that were posted become tasks
            if not (tasks := [task for *_, task in self.running.values()]):
                return
            if finishing := [task for task in tasks if isinstance(task, _FinishingTask)]:
                await asyncio.wait(finishing, timeout=CLOSE_WAIT)
            for task in tasks:
                task.cancel()
            if (await asyncio.wait(tasks, timeout=CLOSE_WAIT))[1]:
                return


class LoopRunner(JobRunner):
    aborts = (GeneratorExit, asyncio.CancelledError)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # By the id of a loop, which its shard keeps. Written on that loop, or once it has gone.
        self._by_loop: dict[int, ref[LoopShard]] = {}

    def shard_of(self, loop: AbstractEventLoop | None) -> LoopShard | None:
        return shard() if (shard := self._by_loop.get(id(loop))) else None

    def current_shard(self) -> LoopShard | None:
        return self.shard_of(_get_running_loop() or current_companion_loop())

    def new_shard(self, lease_type: type[AnyLease], loop: AbstractEventLoop) -> LoopShard:
        shard = LoopShard(self, lease_type, loop)
        self._by_loop[id(loop)] = ref(shard)
        shard.ticker = Ticker(loop, self.config.reap_interval, shard.tick, dropped=shard.die)
        add_user(loop, shard)
        self.add_shard(shard)
        return shard

    def forget(self, shard: LoopShard) -> None:
        """Its loop is letting go of it, so no thread may remember it either."""
        self._by_loop.pop(id(shard.loop), None)
        forget_shards()

    def waker(self) -> Waker:
        return LoopWaker(asyncio.get_running_loop())

    def step(self, flow: Flow[None]) -> Awaitable[None]:
        return await_steps(flow)

    def within(self, deadline: float, step: Awaitable[None]) -> Awaitable[None]:
        return within(deadline, step)

    def start_later(self, kind: str, shard: LoopShard | None, job: Flow[None]) -> None:
        super().start_later(kind, shard, job)
        if shard is not None:  # a loop that is shutting down waits for this
            shard.unposted.append(None)
            self.state.lock.later(shard.unposted.pop)

    def meet(self, target: float) -> None:
        """Also close, on a loop that runs, what a stopped loop has been asked to."""
        super().meet(target)
        for shard in self.shards() if self.state.registry.closing else ():
            for job, (kind, since) in shard.posted.copy().items():
                stalled = now() - since >= STALLED and not shard.loop.is_running()
                if kind == "close" and stalled and shard.posted.pop(job, None):
                    self.launch(kind, None, job)

    def cancel_dial(self, dial: Dial) -> None:
        if isinstance(shard := dial.shard, LoopShard) and (job := dial.job()) is not None:
            self.state.lock.later(partial(post, shard.loop, shard.cancel_job, job))

    def launch(self, kind: str, shard: LoopShard | None, job: Flow[None]) -> None:
        if shard is None and (claim := unless_short(shared_claim)) is not None:
            post(claim.loop, _spawn_on_shared, claim, self.job_name(kind), job)
        elif (shard := shard or self.current_shard()) is not None:
            shard.post_job(kind, job)
        else:
            job.close()

    def before_wait(self, shard: Shard | None, waker: Waker) -> float:
        if isinstance(shard, LoopShard) and not shard.watching and len(self._by_loop) > 1:
            shard.watch_stopped_loops()
        return inf
