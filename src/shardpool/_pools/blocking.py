"""The driver of `Pool`: it runs flows by blocking, and jobs on helper threads."""

import threading
from collections import deque
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, TypeVar

from .._engine import forget_shards
from .._flows.flow import Flow
from .._runtime.background import on_helper, shielded
from .._runtime.loops import companion_loop
from .._runtime.process import OnCollect
from .._runtime.quiesce import quiesce
from .._runtime.ticker import Ticker
from .._state import lock
from .runner import BaseDriver, DrivenShard

T = TypeVar("T")


def drive(flow: Flow[T]) -> T:
    """Run a flow whose steps are over by the time that it yields them."""
    result = None
    try:
        while True:
            result = flow.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except BaseException:
        flow.close()  # a signal came between two steps
        raise


def drive_for_caller(flow: Flow[T]) -> T:
    """Run the flow of a public call."""
    try:
        return drive(flow)
    finally:
        quiesce()


class ThreadBell(SimpleQueue[None]):
    __slots__ = ()

    def ring(self) -> None:
        self.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self.get(True, min(seconds, threading.TIMEOUT_MAX))
        except Empty:
            pass


class ThreadShard(DrivenShard):
    """With a `thread_bound` manager, jobs become chores, which wait for the owner's next touch."""

    driver: "BlockingDriver"

    def __init__(self, driver: "BlockingDriver", lease_type: type[Any]) -> None:
        super().__init__(driver, lease_type)
        config, mobility = driver.config, driver.mobility
        self.relays = (
            mobility.movable
            and not mobility.hooked
            and config.max_waiters is None
            and self.owner != threading.main_thread().ident  # whose signals could cut a hand-over
        )
        self.chores: deque[Flow[None]] = deque()  # anyone appends; whoever pops one runs it
        self.reap_due = False  # set by the ticker, cleared by the owner
        self.bell: ThreadBell | None = None  # of the owner's latest wait; written by the owner

    def tick(self) -> None:
        if self.driver.bound:
            self.reap_due = self.summoned = True
        else:
            self.driver.core.reap(self)

    def add_chore(self, job: Flow[None]) -> None:
        self.chores.append(job)
        self.summoned = True
        if not self.owner:  # read after the append; the owner zeroes it before its last look
            self.drain_chores(run=False)
        elif self.bell is not None and self.bell.empty():
            self.bell.ring()

    def drain_chores(self, *, run: bool) -> None:
        while True:
            try:
                job = self.chores.popleft()
            except IndexError:
                return
            if run:
                drive(job)
            else:
                job.close()

    def leave(self) -> None:
        """Retire the shard: on its thread as that ends, or on any thread if the pool is dropped."""
        forget_shards()
        self.stop_ticker()
        self.driver.retire(self, dead=False)
        self.driver.do_chores(self)
        self.owner = 0  # thread ids are reused
        self.drain_chores(run=False)


class _Local(threading.local):
    shard: ThreadShard | None = None
    lifetime: OnCollect


class BlockingDriver(BaseDriver):
    shield = shielded

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.bound = not self.mobility.movable
        if self.bound:  # dials run on their owner's thread, whose Ctrl-C must not be swallowed
            self.aborts = (GeneratorExit, KeyboardInterrupt, SystemExit)
        self.local = _Local()

    def current_shard(self) -> ThreadShard | None:
        return self.local.shard

    def new_shard(self, lease_type: type[Any]) -> ThreadShard:
        """Give the calling thread its shard. If a signal cuts in, the next try cleans up."""
        if self.core.closed or self.core.guard.defunct():
            raise self.core.closed_error()
        shard = ThreadShard(self, lease_type)
        self.local.lifetime = OnCollect(shard.leave)
        shard.ticker = Ticker(companion_loop(), self.config.reap_interval, shard.tick)
        self.enrol(shard)
        self.local.shard = shard
        return shard

    def bell(self) -> ThreadBell:
        return ThreadBell()

    def step(self, flow: Flow[None]) -> None:
        drive(flow)

    def within(self, deadline: float, step: None) -> None:
        """A blocking step is already over."""

    def launch(self, kind: str, shard: ThreadShard | None, job: Flow[None]) -> None:
        if self.bound and shard is not None:
            shard.add_chore(job)
        else:
            on_helper(f"shardpool-{self.config.name}-{kind}", partial(drive, job))

    def do_chores(self, shard: ThreadShard, bell: Any = None) -> None:
        if not self.bound or shard.owner != get_ident() or get_ident() in lock.locking:
            return
        while True:
            shard.bell = bell  # each time round, as a chore may have waited with its own
            if not shard.summoned:
                return
            shard.summoned = False
            if shard.reap_due:
                shard.reap_due = False
                self.core.reap(shard)
            try:
                shard.drain_chores(run=True)
            except BaseException:
                shard.summoned = True
                raise
