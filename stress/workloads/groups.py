"""Groups whose jobs borrow connections: cancels race with returns, and a shutdown with both."""

import asyncio
import threading
import time
from concurrent.futures import CancelledError
from contextlib import contextmanager

import shardpool

from ..harness.backend import Fault
from ..harness.jitter import jittery
from ..harness.modes import Async
from ..harness.run import require
from .parallel import until_a_shutdown


class _Connection:
    query = None  # an event, while its borrower runs one


class _Manager(shardpool.Manager):
    """As on a real server, a cancel takes time, and stops whichever query is running by then."""

    def __init__(self, run):
        self._run = run

    def connect(self):
        return _Connection()

    def cancel(self, conn):
        time.sleep(0.001)
        self.strike(conn)

    def strike(self, conn):
        self._run.count("cancels")
        if (query := conn.query) is not None:
            query.set()


class _AsyncManager(shardpool.AsyncManager):
    __init__, strike = _Manager.__init__, _Manager.strike

    async def connect(self):
        return _Connection()

    async def cancel(self, conn):
        await asyncio.sleep(0.001)
        self.strike(conn)


class _Job:
    def __init__(self, run, pool, random, querying):
        self._run, self._pool, self._querying = run, pool, querying
        self._seconds = random.choice((0, 0.0005, 0.004))
        self.fails = random.random() < 0.05
        self.runs, self.running = [], False  # written by whoever runs it

    def function(self):
        with self._counted(), self._pool.acquire() as conn, self._query(conn) as struck:
            struck.wait(self._seconds)

    async def coroutine(self):
        with self._counted():
            async with self._pool.acquire() as conn:
                with self._query(conn):
                    await asyncio.sleep(self._seconds)

    @contextmanager
    def _counted(self):
        self.runs.append(None)
        self.running = True
        try:
            yield
        finally:
            self.running = False
        if self.fails:
            raise Fault

    @contextmanager
    def _query(self, conn):
        conn.query = struck = threading.Event()
        self._querying.set()
        try:
            yield struck
        finally:
            conn.query = None
            if struck.is_set() and not shardpool.cancelled():
                self._run.fail("a borrower got another's cancel")


@jittery
def groups(run, mode):
    """Groups end well, fail, expire and are cancelled, beside jobs that nothing may cancel."""
    kind, made = "coroutine" if mode is Async else "function", []
    if mode is Async:
        pool = shardpool.AsyncPool(_AsyncManager(run), max_total=2, acquire_timeout=None)
    else:
        pool = shardpool.Pool(_Manager(run), max_total=2, acquire_timeout=None)

    def nested(executor, job):
        with executor.group() as group:
            group.submit(getattr(job, kind))

    def start(executor, group, random, job):
        random.choice(
            (
                lambda: group.submit(getattr(job, kind)),
                lambda: group.map(getattr(_Job, kind), [job]),
                lambda: group.submit(group.submit, getattr(job, kind)),
                lambda: group.submit(nested, executor, job),
            )
        )()

    def lap(executor, random):
        querying = threading.Event()
        jobs = [_Job(run, pool, random, querying) for _ in range(random.randint(1, 5))]
        made.extend([*jobs, bystander := _Job(run, pool, random, threading.Event())])
        outside, cancels = executor.submit(getattr(bystander, kind)), random.random() < 0.6
        timeout = random.choice((None, None, 0.003))
        try:
            with executor.group(timeout) as group:
                for job in jobs:
                    start(executor, group, random, job)
                if cancels:  # around the moment at which a connection is returned
                    querying.wait(0.1)
                    time.sleep(random.choice((0, 0, random.uniform(0, 0.004))))
                    group.cancel()
            require(cancels or all(job.runs for job in jobs), "a group lost a job")
            require(cancels or not any(job.fails for job in jobs), "a group lost an error")
        except TimeoutError:
            require(timeout, "a group with no deadline timed out")
        except ExceptionGroup as errors:
            if (others := errors.split(Fault)[1]) is not None:
                while isinstance(others, ExceptionGroup):
                    others = others.exceptions[0]
                require(not isinstance(others, CancelledError) or executor.closed, repr(others))
                raise others from None  # only a shutdown excuses it
        finally:
            require(not any(job.running for job in jobs), "a job outlived its group")
        error = outside.exception(run.stall)
        require(type(error) is (Fault if bystander.fails else type(None)), f"bystander: {error!r}")

    try:
        until_a_shutdown(run, lap)
        run.settle(lambda: (now := pool.metrics()).live > now.idle and "a lease outlived its job")
    finally:
        shardpool.run(pool.close()) if mode is Async else pool.close()
    require(all(len(job.runs) <= 1 for job in made), "a job ran twice")
    run.count("jobs", sum(len(job.runs) for job in made))
