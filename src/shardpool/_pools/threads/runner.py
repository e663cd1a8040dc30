"""The runner of `Pool`: it runs flows by blocking, and jobs on helper threads."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from threading import get_ident
from typing import Any, TypeVar, cast

from ..._core import lock
from ..._core.connection import Mobility
from ..._core.shard import AnyLease, Shard
from ..._core.waiter import Completion
from ..._engine import LeaseBase, ThreadWaker, forget_shards
from ..._engine.waker import Waker
from ..._runtime.fork import OnCollect
from ..._runtime.helpers import RETRY, BoundedCalls, Reservation, on_helper, retry_helpers, shielded
from ..._runtime.imports import module_locks, sharing_imports
from ..._runtime.loops.companions import claim_for_timers
from ..._runtime.loops.ticker import Ticker
from ..._runtime.lost_threads import quiesce
from ..._runtime.steps import run_steps
from ..._runtime.threads import unless_short
from ..flows.jobs import JobRunner
from ..runner import Flow, require_real_threads
from ..shard import PoolShard

T = TypeVar("T")

MOST_CLOSES = 32
"""The threads that one pool's closes may hold. Further closes wait for one of them."""


class ThreadShard(PoolShard):
    """With a `thread_bound` manager, its jobs wait for the owner's next call."""

    runner: "ThreadRunner"

    def __init__(self, runner: "ThreadRunner", lease_type: type[AnyLease]) -> None:
        super().__init__(runner, lease_type, None)
        self.owner_jobs: deque[Flow[None]] = deque()  # anyone appends; whoever pops one runs it
        self.reap_due = False  # set by the ticker, cleared by the owner
        self.waker: Waker | None = None  # of the owner's latest wait; written by the owner

    def start_ticker(self) -> None:
        """Until it has one, the pool-wide ticker serves. With no loop, a later miss tries again."""
        if (claim := unless_short(claim_for_timers)) is not None:
            self.ticker = Ticker(claim, self.runner.config.reap_interval, self.tick)
        if self.runner.state.closed:  # too late for `shut` to have seen it
            self.stop_ticker()

    def tick(self) -> None:
        if self.runner.bound:
            self.reap_due = self.has_owner_jobs = True
        else:
            self.runner.state.reap(self)

    def add_owner_job(self, job: Flow[None]) -> None:
        self.owner_jobs.append(job)
        self.has_owner_jobs = True
        if not self.owner:  # read after the append; the owner zeroes it before its last look
            self.drain_owner_jobs(run=False)
        elif self.waker is not None:
            self.waker.wake()

    def drain_owner_jobs(self, *, run: bool) -> None:
        while True:
            try:
                job = self.owner_jobs.popleft()
            except IndexError:
                return
            if run:
                run_steps(job)
            else:
                job.close()

    def leave(self) -> None:
        """Retire the shard: on its thread as that ends, or on any thread if the pool is dropped."""
        forget_shards()
        self.stop_ticker()
        self.ticker, runner = None, self.runner
        adoptable = runner.mobility is Mobility.ANY_THREAD and runner.state.needs_timer
        if adoptable and self.size == self.idle_count == 1 and not runner.state.closed:
            self.owner = 0
            runner.vacant.append(self)
            return
        runner.state.end_shard(self, False)
        runner.run_owner_jobs(self)
        self.owner = 0  # thread ids are reused
        self.drain_owner_jobs(run=False)


class _ShardLocal(threading.local):
    shard: ThreadShard | None = None
    lifetime: OnCollect
    helping = False  # this thread is a helper, in one of the pool's jobs


class ThreadRunner(JobRunner):
    shield = shielded

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.bound = not self.mobility.movable
        if self.bound:  # dials run on their owner's thread, whose Ctrl-C must not be swallowed
            self.aborts = (GeneratorExit, KeyboardInterrupt, SystemExit)
        self.local = _ShardLocal()
        # Shards of threads that have just ended, each with an idle connection. A new thread adopts
        # one, so that its first checkout is a hit. Anyone appends, and whoever pops one owns it.
        self.vacant: deque[ThreadShard] = deque()
        self._has_common_shard = False  # set by any thread; of two that race, one's is kept
        self._closes = BoundedCalls(MOST_CLOSES)
        self._reservation = None if self.bound else Reservation()  # dropped by `shut`

    def current_shard(self) -> ThreadShard | None:
        return self.local.shard

    def new_shard(self, lease_type: type[AnyLease]) -> ThreadShard:
        """Give the calling thread its shard. If a signal cuts in, that is retired again."""
        require_real_threads()
        adopted = self._pop_vacant()
        shard = adopted or ThreadShard(self, lease_type)
        lifetime = OnCollect(shard.leave)
        if adopted is None:
            self.add_shard(shard)
        else:
            shard.owner = get_ident()
            shard.note_owner()
        if not self.state.needs_timer:  # the engine may serve every miss, and so start none
            shard.start_ticker()
        vars(self.local).update(shard=shard, lifetime=lifetime)  # one call: a finalizer may race us
        return shard

    def _pop_vacant(self) -> ThreadShard | None:
        try:
            return self.vacant.pop()
        except IndexError:
            return None

    def _end_vacant(self) -> None:
        """Then any caller takes their connections before it dials."""
        while self.vacant and (shard := self._pop_vacant()) is not None:
            self.state.end_shard(shard, False)

    def maintain(self) -> None:
        self._end_vacant()
        super().maintain()
        for shard in self.shards():
            if shard.ticker is None and not shard.ended:
                shard.tick()

    def prepare(self) -> None:
        self._end_vacant()
        if self.config.min_total and not self._has_common_shard:
            self.state.add_common_shard(ThreadShard(self, cast("type[AnyLease]", LeaseBase)))
            self._has_common_shard = True
        super().prepare()

    def shut(self, own: Shard | None, prompt: Completion | None, whole: Completion | None) -> None:
        super().shut(own, prompt, whole)
        self._reservation = None

    def waker(self) -> Waker:
        return ThreadWaker()

    def launch(self, kind: str, shard: ThreadShard | None, job: Flow[None]) -> None:
        if self.bound and shard is not None:
            shard.add_owner_job(job)
        else:
            submit = self._closes.submit if kind == "close" else on_helper
            submit(self.job_name(kind), partial(self._help, job))

    def _help(self, job: Flow[None]) -> None:
        self.local.helping = True
        try:
            run_steps(job)
        finally:
            self.local.helping = False

    def run(self, flow: Flow[T], undo: Callable[[T], object] = id) -> T:
        """Run the flow of a public call. `undo` gets its result, if a signal then cuts in."""
        try:
            if module_locks:
                result = sharing_imports(partial(run_steps, flow), lambda: self.local.helping)
            else:
                result = run_steps(flow)
        except Exception:
            quiesce()
            raise
        try:
            quiesce()
        except BaseException:
            undo(result)
            raise
        return result

    def before_wait(self, shard: Shard | None, waker: Waker) -> float:
        if shard is not None:
            self.run_owner_jobs(shard, waker)
        return RETRY if retry_helpers() else inf

    def run_owner_jobs(self, shard: Shard, waker: Waker | None = None) -> None:
        """Jobs that come later wake `waker`."""
        if not self.bound or shard.owner != get_ident() or get_ident() in lock.locking():
            return
        assert isinstance(shard, ThreadShard)
        while True:
            shard.waker = waker  # each time round, as a job may have waited with its own
            if not shard.has_owner_jobs:
                return
            shard.has_owner_jobs = False
            if shard.reap_due:
                shard.reap_due = False
                self.state.reap(shard)
            try:
                shard.drain_owner_jobs(run=True)
            except BaseException:
                shard.has_owner_jobs = True
                raise
