"""A real `Pool` over a backend that keeps its own books, and the checks made in every schedule."""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from threading import get_ident

from shardpool import Manager, Pool, PoolClosed, PoolTimeout, Reservoir

from .scheduler import Stage
from .standins import Interrupted, Stand, end_thread


@dataclass(eq=False)
class Connection:
    opener: int
    held: bool = False
    open: bool = True
    detached: bool = False
    retired: bool = False  # no acquire that begins from now on may get it


class Backend(Manager):
    """The pool swallows most of a manager's errors, so violations are noted for the judge."""

    def __init__(self):
        self.connections = []
        self.violations = []
        self.most = 0  # open at once
        self.faults = []  # each is called by one dial, and may raise

    @property
    def open(self):
        return [conn for conn in self.connections if conn.open]

    def connect(self):
        if self.faults:
            self.faults.pop()()
        self.connections.append(Connection(get_ident()))
        self.most = max(self.most, len(self.open))
        return self.connections[-1]

    def disconnect(self, conn):
        self.require_free(conn, "closed")
        conn.open = False

    def require_free(self, conn, action):
        if conn.held or not conn.open:
            self.violations.append(f"a {'held' if conn.held else 'closed'} connection was {action}")
        if self.thread_bound and conn.opener != get_ident():
            self.violations.append(f"a bound connection was {action} on another thread")


class MovingBackend(Backend):
    def detach(self, conn):
        self.require_free(conn, "detached")
        conn.detached = True
        return conn

    def attach(self, parked):
        self.require_free(parked, "attached")
        parked.detached = False
        return parked


class BoundBackend(Backend):
    thread_bound = True


class World:
    """Threads stay alive after their part, as a thread's end could rescue a forgotten waiter."""

    def __init__(self, scheduler, *, backend=Backend, reservoir=None, **options):
        self.scheduler = scheduler
        self.backend = backend()
        self.pool = Pool(
            self.backend,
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
        closed, retired = self.closed, [conn for conn in self.backend.open if conn.retired]
        try:
            lease = self.pool.acquire(timeout)
        except PoolTimeout:
            self.timeouts += 1
            raise
        conn = lease.conn
        assert not closed, "a closed pool handed out a connection"
        assert not conn.held, "a connection has two holders"
        assert conn.open, "a closed connection was handed out"
        assert not conn.detached, "a detached connection was handed out"
        assert conn not in retired, "a retired connection was handed out"
        conn.held = True
        self.acquires += 1
        self._check_size()
        return lease

    def release(self, lease):
        self._check_size()
        lease.conn.held = False
        lease.release()

    def discard(self, lease):
        lease.conn.held, lease.conn.retired = False, True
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
        for conn in opened:
            conn.retired = True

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
        assert backend.most <= (self._first_cap or inf), "max_total was passed"
        assert len(backend.open) <= (self.pool.config.max_total or inf), "a resize was lost"
        assert metrics.live + metrics.parked == len(backend.open), f"the books are off: {metrics}"
        expected = {
            "created": len(backend.connections),
            "closed": len(backend.connections) - len(backend.open),
            "idle": metrics.live,
            "waiting": 0,
            "acquires": self.acquires,
            "timeouts": self.timeouts,
            **self.expected,
        }
        for name, value in expected.items():
            assert getattr(metrics, name) == value, f"{name} should be {value}: {metrics}"
