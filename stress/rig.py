"""A pool wired to a backend, and the moves that callers make on it."""

import time
from contextlib import asynccontextmanager, suppress

from . import judges
from .backend import Backend, Fault
from .books import Books
from .sides import Async, result
from .trial import require

CLEAN = ("block", "release")
ROUGH = (*CLEAN * 4, "discard", "take", "raise", "unfinished", "elsewhere")
"""Ways to end a lease, each as often as it is to be drawn."""

LOOPS = 4


class Rig:
    """Leaving `with rig:` judges the pool at rest, and closes it.

    `hooks` are the optional ones that the manager has, and `options` are the pool's.
    """

    def __init__(
        self, trial, side, hooks=(), *, bound=False, wire=None, delay=0, flakiness=0, **options
    ):
        self.trial, self.side, self.hooks = trial, side, hooks
        self.backend = Backend(side, trial.new_random(), wire, delay=delay, flakiness=flakiness)
        self.manager = side.manager(self.backend, hooks)
        self.manager.thread_bound = bound
        # No reaper by default: it would serve a forgotten waiter, and so hide a lost wake-up.
        options = {"acquire_timeout": trial.stall, "reap_interval": 3600, **options}
        self.pool = side.pool(self.manager, **options)
        self.counts_every_checkout = True
        self.open_books()

    def open_books(self):
        pinned, moves = self.side is Async or self.manager.thread_bound, "detach" in self.hooks
        self.books = self.backend.books = Books(
            self.trial.fail, self.pool.config, self.side.place, pinned=pinned, moves=moves
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            self.trial.blame(error)
        self.trial.attempt(judges.final, self)
        self.trial.count("checkouts", self.books.checkouts)
        if self.trial.failures:
            self.trial.fail(f"with hooks {self.hooks}, {self.pool.config}\n{self.pool.metrics()}")
        return True

    # Moves

    async def borrow(self, timeout=...):
        retired_below, asked = self.books.retired_below, time.monotonic()
        lease = await result(self.pool.acquire(timeout))
        self.books.lend(lease.conn, retired_below, asked)
        waited = time.monotonic() - asked
        require(
            waited < self.trial.stall, f"a waiter was woken only by its timeout ({waited:.0f} s)"
        )
        size, most = self.pool.local_size(), self.pool.config.max_size
        require(size <= most, f"a shard's size is {size}, with max_size={most}")
        return lease

    async def give_back(self, lease):
        self.books.take_back(lease.conn)
        await result(lease.release())

    @asynccontextmanager
    async def block(self, lease):
        """The lease's own `with` block."""
        async with self.side.block(lease) as conn:
            try:
                yield conn
            except BaseException as error:
                conn.unfit = f"poisoned by {type(error).__name__}"
                raise
            finally:
                self.books.take_back(conn)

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
                await self.side.sleep(pause)
            finally:
                await self.end(lease, ending)

    def invalidate(self):
        self.books.retire_all(self.pool.invalidate)
        self.trial.count("invalidations")

    def close(self):
        """Close the pool, and say whether that finished."""

        async def closing():
            return await result(self.pool.close(wait=self.trial.stall))

        return self.side.run(closing())

    async def _use_in_block(self, lease, ending, pause):
        async with self.block(lease) as conn:
            operation = lease.begin_op()
            await self.side.sleep(pause)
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
            self.books.take_back(conn)
            await result(lease.discard())
        elif ending == "elsewhere":
            releaser = self.trial.spawn(self.side.run_alone, self.give_back(lease))
            await self.side.wait(releaser.join)
        else:
            await self.give_back(lease)

    def _keep(self, conn):
        self.books.strike(conn, taken=True)
        self.books.take_back(conn)

    # Callers

    def crowd(self, caller, count=None, *, meanwhile=None, loops=LOOPS):
        """Run `count` of `caller(random)` at once, and `meanwhile()` on this thread.

        Afterwards, while all their threads still live, each shard must be able to fill itself.
        """
        trial, side = self.trial, self.side
        randoms = [trial.new_random() for _ in range(count or trial.threads)]
        threads = min(len(randoms), loops) if side is Async else len(randoms)
        start = trial.barrier(threads + 1, trial.start_clock)
        done = trial.barrier(threads + 1, self.backend.heal)
        probe = judges.ShardProbe(self, threads)

        async def serve(index):
            start.wait()
            await side.gather(*map(caller, randoms[index::threads]))
            await side.wait(done.wait)
            await probe.take_turn(index)

        def lead():
            start.wait()
            if meanwhile is not None:
                meanwhile()
            done.wait()

        running = [trial.spawn(side.run_alone, serve(index)) for index in range(threads)]
        trial.attempt(lead)
        for thread in running:
            thread.join()
