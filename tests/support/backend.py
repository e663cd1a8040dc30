"""A backend in memory. It keeps its own books, and its calls can be made to fail or to hang."""

import asyncio
import itertools
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import Future

from shardpool import AsyncManager, Manager
from shardpool._engine import now
from tests.support.threads import PATIENCE, eventually

CHECKS = ("recycle", "commit", "reset")
MOVES = ("detach", "attach")


class Fault(Exception):
    pass


class Down(Fault):
    """The one kind that `retryable` accepts."""


class Conn:
    def __init__(self, number, home):
        self.number = number
        self.home = home  # the thread or loop that may touch it; None if any may
        self.calls = []
        self.metas = []
        self.holder = None
        self.busy = False  # inside a manager call
        self.closed = False

    def __repr__(self):
        return f"Conn({self.number})"


class Parked:
    """What `detach` gives."""

    def __init__(self, conn):
        self.conn = conn


class Gate:
    """Holds up manager calls until it is opened. They then raise `error`, if there is one."""

    def __init__(self):
        self.arrivals = []
        self._opened = Future()
        self._opened.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def reached(self, times=1):
        eventually(lambda: len(self.arrivals) >= times)

    def open(self, error=None):
        if not self._opened.done():
            self._opened.set_result(error)

    def block(self):
        self.arrivals.append(None)
        return self._opened.result(5 * PATIENCE)

    async def wait(self):
        self.arrivals.append(None)
        return await asyncio.wrap_future(self._opened)


class Backend:
    """Everything is guarded by `lock`. What must never happen is noted in `violations`."""

    def __init__(self):
        self.lock = threading.RLock()  # a finalizer may re-enter
        self.conns = []
        self.calls = Counter()
        self.running = Counter()
        self.peak_open = self.peak_dials = 0
        self.violations = []
        self.vouches = False  # the answer of `survives`
        self.outage = None  # what every unplanned dial meets: an exception class or a gate
        self.admits = None  # its limit of connections
        self.dialled_at = []
        self.outdates = None  # the answer of `outdated`
        self._numbers = itertools.count(1)
        self._plans = defaultdict(deque)
        self._gates = []

    @property
    def open(self):
        with self.lock:
            return [conn for conn in self.conns if not conn.closed]

    def plan(self, hook, outcomes):
        """Say what the next calls of `hook` meet: each an error, a gate or None."""
        self._plans[hook].extend(outcomes)

    def fail(self, hook, times=1, error=None):
        """Make the next calls of `hook` raise."""
        self.plan(hook, (error or Fault(hook) for _ in range(times)))

    def hang(self, hook, times=1):
        """Make the next calls of `hook` wait at the gate that this returns."""
        self._gates.append(gate := Gate())
        self.plan(hook, [gate] * times)
        return gate

    def go_silent(self):
        """Make every dial wait at the gate that this returns, until `outage` is changed."""
        self._gates.append(gate := Gate())
        self.outage = gate
        return gate

    def heal(self):
        with self.lock:
            self.outage = self.admits = None
            self._plans.clear()
        for gate in self._gates:
            gate.open()

    def hold(self, conn, holder):
        with self.lock:
            self._expect(conn.holder is None, conn, "has two holders")
            self._expect(not conn.closed and not conn.busy, conn, "was handed out closed or busy")
            conn.holder = holder

    def begin(self, hook, conn, here):
        """Note a call, and give what was planned for it: an error, a gate or None."""
        with self.lock:
            self.calls[hook] += 1
            self.running[hook] += 1
            if conn is None:
                self.dialled_at.append(now())
                self.peak_dials = max(self.peak_dials, self.running[hook])
                self.peak_open = max(self.peak_open, len(self.open) + self.running[hook])
            else:
                self._expect(conn.holder is None, conn, f"got {hook} while leased")
                self._expect(not conn.closed and not conn.busy, conn, f"got {hook} closed or busy")
                self._expect(conn.home in (None, here), conn, f"got {hook} away from home")
                conn.busy = True
                conn.calls.append(hook)
            if self._plans[hook]:
                return self._plans[hook].popleft()
            return self._answer_dial() if conn is None else None

    def _answer_dial(self):
        if (outage := self.outage) is not None:  # read once: a test may end it at any moment
            return outage if isinstance(outage, Gate) else outage("refused")
        if self.admits is not None and len(self.open) + self.running["connect"] > self.admits:
            return Down("sorry, too many clients already")
        return None

    def end(self, hook, conn, here, succeeded):
        with self.lock:
            self.running[hook] -= 1
            if conn is None:
                if succeeded:
                    self.conns.append(conn := Conn(next(self._numbers), here))
                return conn
            conn.busy = False
            if hook == "disconnect" or (hook == "attach" and not succeeded):
                conn.closed = True
            elif succeeded and hook in MOVES:
                conn.home = here if hook == "attach" else None
            return conn

    def _expect(self, condition, conn, complaint):
        if not condition:
            self.violations.append(f"{conn} {complaint}")


class _Calls:
    """Every manager method. `make_manager` picks some."""

    def connect(self):
        return self.call("connect", None)

    def recycle(self, conn, meta):
        conn.metas.append(meta)
        return self.call("recycle", conn)

    def commit(self, conn):
        return self.call("commit", conn)

    def reset(self, conn):
        return self.call("reset", conn)

    def detach(self, conn):
        return Parked(_Blocking.call(self, "detach", conn))

    def attach(self, parked):
        return self.call("attach", parked.conn)

    def disconnect(self, conn):
        return self.call("disconnect", conn)

    def retryable(self, error):
        return isinstance(error, Down)

    def outdated(self, conn, error):
        return self.backend.outdates if isinstance(error, Fault) else None

    def survives(self, conn, error):
        if isinstance(self.backend.vouches, Exception):
            raise self.backend.vouches
        return self.backend.vouches


class _Blocking:
    def here(self):
        return threading.get_ident() if self.thread_bound else None

    def call(self, hook, conn):
        plan = self.backend.begin(hook, conn, self.here())
        error = plan.block() if isinstance(plan, Gate) else plan
        conn = self.backend.end(hook, conn, self.here(), error is None)
        if error is not None:
            raise error
        return conn


class _Awaiting:
    def here(self):
        return asyncio.get_running_loop()

    async def call(self, hook, conn):
        here = self.here()
        error = self.backend.begin(hook, conn, here)
        try:
            if isinstance(error, Gate):
                error = await error.wait()
        finally:
            conn = self.backend.end(hook, conn, here, error is None)
        if error is not None:
            raise error
        return conn


def make_manager(backend, *, awaiting=False, hooks=(), **attributes):
    """A manager that defines `connect`, `disconnect`, the questions and the `hooks` named."""
    names = ["connect", "disconnect", "survives", "retryable", "outdated", *hooks]
    members = {name: vars(_Calls)[name] for name in names}
    bases = (_Awaiting, AsyncManager) if awaiting else (_Blocking, Manager)
    return type("FakeManager", bases, {"backend": backend, **members, **attributes})()
