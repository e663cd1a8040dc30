"""The pool under test, on a fake backend, and what callers do with it."""

import time
from contextlib import asynccontextmanager, suppress

from shardpool import PoolError

from . import checks
from .backend import Backend, Fault
from .modes import Async, result
from .monitor import Monitor
from .run import require

CLEAN = ("block", "release")
ROUGH = (*CLEAN * 4, "discard", "take", "raise", "unfinished", "elsewhere")
"""Ways to end a lease, each as often as it is to be drawn."""

LOOPS = 4


class Harness:
    """Leaving `with harness:` checks the pool at rest, and closes it.

    `hooks` are the optional ones that the manager has, and `options` are the pool's.
    """

    def __init__(
        self, run, mode, hooks=(), *, bound=False, client=None, delay=0, flakiness=0, **options
    ):
        self.run, self.mode, self.hooks = run, mode, hooks
        self.backend = Backend(mode, run.new_random(), client, delay=delay, flakiness=flakiness)
        self.manager = mode.manager(self.backend, hooks)
        self.manager.thread_bound = bound
        # No reaper by default: it would serve a forgotten waiter, and so hide a lost wake-up.
        options = {"acquire_timeout": run.stall, "reap_interval": 3600, **options}
        self.pool = mode.pool(self.manager, **options)
        self.counts_every_checkout = True
        self.start_monitor()

    def start_monitor(self):
        pinned, moves = self.mode is Async or self.manager.thread_bound, "detach" in self.hooks
        self.monitor = self.backend.monitor = Monitor(
            self.run.fail, self.pool.config, self.mode.place, pinned=pinned, moves=moves
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.run.blame(error)
        self.run.attempt(checks.final, self)
        self.run.count("checkouts", self.monitor.checkouts)
        if self.run.failures:
            self.run.fail(f"with hooks {self.hooks}, {self.pool.config}\n{self.pool.metrics()}")
        return True

    # Moves

    async def borrow(self, timeout=...):
        retired_below, asked = self.monitor.retired_below, time.monotonic()
        lease = await result(self.pool.acquire(timeout))
        self.monitor.lend(lease.conn, retired_below, asked)
        waited = time.monotonic() - asked
        require(waited < self.run.stall, f"a waiter was woken only by its timeout ({waited:.0f} s)")
        size, most = self.pool.local_size(), self.pool.config.max_size
        require(size <= most, f"a shard's size is {size}, with max_size={most}")
        return lease

    async def give_back(self, lease):
        self.monitor.take_back(lease.conn)
        await result(lease.release())

    @asynccontextmanager
    async def block(self, lease):
        """The lease's own `with` block. A caller that leaves an operation open sets `unfit`."""
        unfinished = False
        try:
            async with self.mode.block(lease) as conn:
                try:
                    yield conn
                    unfinished = conn.unfit and "commit" in self.hooks
                except BaseException as error:
                    conn.unfit = f"poisoned by {type(error).__name__}"
                    raise
                finally:
                    self.monitor.take_back(conn)
        except PoolError as error:
            if not (unfinished and "not committed" in str(error)):
                raise
        else:
            require(not unfinished, "a block with an open operation ended as if committed")

    async def visit(self, random, endings=CLEAN, hold=0.0, timeout=...):
        """One checkout, held for up to `hold` seconds. The backend's own faults are let pass."""
        ending, pause = random.choice(endings), random.uniform(0, hold)
        with suppress(Fault):
            lease = await self.borrow(timeout)
            if ending == "leak":
                self._keep(lease.conn)
                return
            if ending in ("block", "raise", "unfinished"):
                await self._use_in_block(lease, ending, pause)
                return
            try:
                await self.mode.sleep(pause)
            finally:
                await self.end(lease, ending)

    def invalidate(self):
        self.monitor.retire_all(self.pool.invalidate)
        self.run.count("invalidations")

    def close(self):
        """Close the pool, and say whether that finished."""

        async def closing():
            return await result(self.pool.close(wait=self.run.stall))

        return self.mode.run(closing())

    async def _use_in_block(self, lease, ending, pause):
        async with self.block(lease) as conn:
            operation = lease.begin_op()
            await self.mode.sleep(pause)
            if ending == "unfinished":
                conn.unfit = "poisoned by an unfinished operation"
                return
            operation.complete_op()
            if ending == "raise":
                raise Fault

    async def end(self, lease, ending):
        conn = lease.conn
        if ending == "take":
            self._keep(conn)
            lease.take()
        elif ending == "discard":
            conn.unfit = "discarded"
            self.monitor.take_back(conn)
            await result(lease.discard())
        elif ending == "elsewhere":
            releaser = self.run.spawn(self.mode.run_alone, self.give_back(lease))
            await self.mode.wait(releaser.join)
        else:
            await self.give_back(lease)

    def _keep(self, conn):
        self.monitor.strike(conn, taken=True)
        self.monitor.take_back(conn)

    # Callers

    def crowd(self, caller, count=None, *, meanwhile=None, loops=LOOPS):
        """Run `count` of `caller(random)` at once, and `meanwhile()` on this thread.

        Afterwards, while all their threads still live, each shard must be able to fill itself.
        """
        run, mode = self.run, self.mode
        randoms = [run.new_random() for _ in range(count or run.threads)]
        threads = min(len(randoms), loops) if mode is Async else len(randoms)
        start = run.barrier(threads + 1, run.start_clock)
        done = run.barrier(threads + 1, self.backend.heal)
        probe = checks.ShardProbe(self, threads)

        async def serve(index):
            start.wait()
            await mode.gather(*map(caller, randoms[index::threads]))
            await mode.wait(done.wait)
            await probe.take_turn(index)

        def lead():
            start.wait()
            if meanwhile is not None:
                meanwhile()
            done.wait()

        running = [run.spawn(mode.run_alone, serve(index)) for index in range(threads)]
        run.attempt(lead)
        for thread in running:
            thread.join()
