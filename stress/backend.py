"""What a pool's manager talks to: it keeps the books, and is slow or fails when told to."""

from contextlib import contextmanager
from math import inf

CHECKS = ("recycle", "commit", "reset")
MOVES = ("detach", "attach")


class Fault(Exception):
    """A failure made on purpose."""


class Unreachable(Fault):
    """The one kind that the manager calls retryable."""


class NoWire:
    """Stands where `wires` has real connections."""

    async def _nothing(self, *args):
        pass

    connect = recycle = detach = attach = disconnect = _nothing


class Backend:
    """The manager's hooks, as coroutines for either side.

    Each call takes up to `delay` seconds (ten times that for a dial or a close), and fails with
    the chance `flakiness`.
    """

    def __init__(self, side, random, wire=None, *, delay=0.0, flakiness=0.0):
        self.books = None  # set before the first dial, and again in a forked child
        self.wire = wire or NoWire()
        self._side = side
        self._random = random  # shared: each draw is atomic
        self._delay, self._flakiness = delay, flakiness  # anyone may zero them
        # What dials meet. One thread at a time replaces these.
        self.down = False
        self.admits = inf
        self.hangs = None  # an event; a dial that finds one waits for it

    def heal(self):
        self._delay = self._flakiness = 0
        self.down, self.admits = False, inf
        hangs, self.hangs = self.hangs, None
        if hangs is not None:
            hangs.set()

    def retryable(self, error):
        return isinstance(error, Unreachable)

    async def connect(self):
        conn = self.books.begin_dial()
        try:
            await self._misbehave(10)
            hangs = self.hangs
            while hangs is not None and not hangs.is_set():
                await self._side.sleep(0.005)
            if self.down:
                raise Unreachable("connection refused")
            if len(self.books.open) >= self.admits:
                raise Unreachable("too many connections")
            conn.wire = await self.wire.connect()
        except BaseException:
            self.books.end_dial(conn, opened=False)
            raise
        self.books.end_dial(conn, opened=True)
        return conn

    async def disconnect(self, conn):
        with self._call("disconnect", conn):
            try:
                await self.wire.disconnect(conn.wire)
                await self._misbehave(10)
            finally:
                self.books.strike(conn)

    async def recycle(self, conn, meta):
        with self._call("recycle", conn):
            await self._misbehave(1)
            if self.down:
                raise Fault
            await self.wire.recycle(conn.wire, meta)

    async def commit(self, conn):
        with self._call("commit", conn):
            await self._misbehave(1)

    async def reset(self, conn):
        with self._call("reset", conn):
            await self._misbehave(1)

    async def detach(self, conn):
        with self._call("detach", conn):
            await self._misbehave(0)
            conn.wire = await self.wire.detach(conn.wire)
            self.books.move(conn, detached=True)
        return conn

    async def attach(self, conn):
        with self._call("attach", conn):
            self.books.move(conn, detached=False)
            parked, conn.wire = conn.wire, None  # a wire that fails to attach is gone
            conn.wire = await self.wire.attach(parked)
            await self._misbehave(1)
        return conn

    @contextmanager
    def _call(self, hook, conn):
        self.books.enter(conn, hook)
        try:
            yield
        except BaseException as error:
            conn.unfit = conn.unfit or f"left by {type(error).__name__} in {hook}"
            raise
        finally:
            self.books.leave(conn)

    async def _misbehave(self, slowness):
        if most := self._delay * slowness:
            await self._side.sleep(self._random.choice((0, self._random.uniform(0, most))))
        if self._flakiness and self._random.random() < self._flakiness:
            raise Fault
