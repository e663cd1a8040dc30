"""A real `Pool` over the fake backend, and the checks made in every schedule."""

from contextlib import suppress
from math import inf

from shardpool import Pool, PoolClosed, PoolTimeout, Reservoir
from tests.support.backend import Backend, make_manager

from .scheduler import Stage
from .standins import Interrupted, Stand, end_thread


class World:
    """Threads stay alive after their part, as a thread's end could rescue a forgotten waiter."""

    def __init__(self, scheduler, *, hooks=(), bound=False, reservoir=None, **options):
        def connect(manager):
            if faults:
                faults.pop()()
            return manager.call("connect", None)

        self.scheduler = scheduler
        self.backend = Backend()
        self.faults = faults = []  # each is called by one dial, and may raise
        self.retired = set()  # no acquire that begins from now on may get these
        self.pool = Pool(
            make_manager(self.backend, hooks=hooks, thread_bound=bound, connect=connect),
            acquire_timeout=None,
            reservoir=reservoir and Reservoir(reservoir),
            name="pool",
            **options,
        )
        self._first_cap = self.pool.config.max_total
        self.closed = False  # a call of `close` has returned
        self.acquires = 0
        self.timeouts = 0
        self.expected = {"poisoned": 0, "leaked": 0}  # further metrics, at rest
        scheduler.spawn("judge", self._judge)

    def thread(self, body, name=None):
        """A decorator. Up to `start()`, threads run in the order of their definition."""

        def main():
            body()
            self.scheduler.until(Stage.EXIT)
            self.end_thread()

        self.scheduler.spawn(name or body.__name__, main)

    def start(self):
        self.scheduler.until(Stage.RACE)

    def acquire(self, timeout=None):
        closed, retired = self.closed, self.retired.copy()
        try:
            lease = self.pool.acquire(timeout)
        except PoolTimeout:
            self.timeouts += 1
            raise
        conn = lease.conn
        assert not closed, "a closed pool handed out a connection"
        assert conn.calls[-1:] != ["detach"], "a detached connection was handed out"
        assert conn not in retired, "a retired connection was handed out"
        self.backend.hold(conn, "a borrower")
        assert not self.backend.violations, self.backend.violations
        self.acquires += 1
        self._check_size()
        return lease

    def release(self, lease):
        self._check_size()
        lease.conn.holder = None
        lease.release()

    def discard(self, lease):
        lease.conn.holder = None
        self.retired.add(lease.conn)
        lease.discard()

    def use(self, timeout=None):
        lease = self.acquire(timeout)
        self.scheduler.step()
        self.release(lease)

    def use_unless_closed(self):
        with suppress(PoolClosed):
            self.use()

    def use_unless_interrupted(self):
        """If this has to wait, the wait raises: at any moment, before or after a grant."""
        Stand.interruptible.add(self.scheduler.current)
        with suppress(Interrupted):
            self.use()

    def invalidate(self):
        opened = self.backend.open
        self.pool.invalidate()
        self.retired.update(opened)

    def close(self, wait=None):
        finished = self.pool.close(wait)
        self.closed = True
        assert not (finished and self.backend.open), "close() said that it had finished too soon"

    def reap(self):
        for timer in Stand.timers.copy():
            timer.fire()

    def end_thread(self):
        end_thread(self.pool)

    def _judge(self):
        self.scheduler.until(Stage.JUDGE)
        self._check_books()
        if self.closed:
            assert not self.backend.open, "a connection outlived the close"
        elif (cap := self.pool.config.max_total) is not None:
            # These wait for ever if a place has been lost, or a connection hidden.
            leases = [self.acquire() for _ in range(min(cap, self.pool.config.max_size))]
            for lease in leases:
                self.release(lease)
        self.close(wait=inf)
        self._check_books()
        self.end_thread()

    def _check_size(self):
        assert self.pool.local_size() <= self.pool.config.max_size, "a shard is above max_size"

    def _check_books(self):
        backend, metrics = self.backend, self.pool.metrics()
        assert not backend.violations, backend.violations
        assert backend.peak_open <= (self._first_cap or inf), "max_total was passed"
        assert len(backend.open) <= (self.pool.config.max_total or inf), "a resize was lost"
        assert metrics.live + metrics.parked == len(backend.open), f"the books are off: {metrics}"
        expected = {
            "created": len(backend.conns),
            "closed": len(backend.conns) - len(backend.open),
            "idle": metrics.live,
            "waiting": 0,
            "acquires": self.acquires,
            "timeouts": self.timeouts,
            **self.expected,
        }
        for name, value in expected.items():
            assert getattr(metrics, name) == value, f"{name} should be {value}: {metrics}"
