"""What a pool's manager talks to: it tells the monitor all, and is slow or fails when told to."""

from contextlib import contextmanager
from math import inf

CHECKS = ("recycle", "commit", "reset")
MOVES = ("detach", "attach")


class Fault(Exception):
    """A failure made on purpose."""


class Unreachable(Fault):
    """The one kind that the manager calls retryable."""


class NoClient:
    """Stands where `echo` has real connections."""

    async def _nothing(self, *args):
        pass

    connect = recycle = detach = attach = disconnect = _nothing


class Backend:
    """The manager's hooks, as coroutines for either mode.

    Each call takes up to `delay` seconds (ten times that for a dial or a close), and fails with
    the chance `flakiness`.
    """

    def __init__(self, mode, random, client=None, *, delay=0.0, flakiness=0.0):
        self.monitor = None  # set before the first dial, and again in a forked child
        self.client = client or NoClient()
        self._mode = mode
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
        conn = self.monitor.begin_dial()
        try:
            await self._misbehave(10)
            hangs = self.hangs
            while hangs is not None and not hangs.is_set():
                await self._mode.sleep(0.005)
            if self.down:
                raise Unreachable("connection refused")
            if len(self.monitor.open) >= self.admits:
                raise Unreachable("too many connections")
            conn.socket = await self.client.connect()
        except BaseException:
            self.monitor.end_dial(conn, opened=False)
            raise
        self.monitor.end_dial(conn, opened=True)
        return conn

    async def disconnect(self, conn):
        with self._call("disconnect", conn):
            try:
                await self.client.disconnect(conn.socket)
                await self._misbehave(10)
            finally:
                self.monitor.strike(conn)

    async def recycle(self, conn, meta):
        with self._call("recycle", conn):
            await self._misbehave(1)
            if self.down:
                raise Fault
            await self.client.recycle(conn.socket, meta)

    async def commit(self, conn):
        with self._call("commit", conn):
            await self._misbehave(1)

    async def reset(self, conn):
        with self._call("reset", conn):
            await self._misbehave(1)

    async def detach(self, conn):
        with self._call("detach", conn):
            await self._misbehave(0)
            conn.socket = await self.client.detach(conn.socket)
            self.monitor.move(conn, detached=True)
        return conn

    async def attach(self, conn):
        with self._call("attach", conn):
            self.monitor.move(conn, detached=False)
            parked, conn.socket = conn.socket, None  # a socket that fails to attach is gone
            conn.socket = await self.client.attach(parked)
            await self._misbehave(1)
        return conn

    @contextmanager
    def _call(self, hook, conn):
        self.monitor.enter(conn, hook)
        try:
            yield
        except BaseException as error:
            conn.unfit = conn.unfit or f"left by {type(error).__name__} in {hook}"
            raise
        finally:
            self.monitor.leave(conn)

    async def _misbehave(self, slowness):
        if most := self._delay * slowness:
            await self._mode.sleep(self._random.choice((0, self._random.uniform(0, most))))
        if self._flakiness and self._random.random() < self._flakiness:
            raise Fault
