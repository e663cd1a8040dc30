"""One process of a `Fleet`. It obeys a line of JSON at a time, and ends when the fleet does."""

import asyncio
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import shardpool
from shardpool import AsyncPool, Budget, Pool, PoolTimeout
from shardpool.managers import sockets, streams
from tests.support.scripts import block, done, pause, run_here

HOST = "127.0.0.1"


class Blocking(sockets.TCP):
    def connect(self):
        sock = super().connect()
        sock.sendall(b"%d" % os.getpid())
        sock.recv(1)
        return sock


class Awaiting(streams.TCP):
    async def connect(self):
        reader, writer = await super().connect()
        writer.write(b"%d" % os.getpid())
        await reader.readexactly(1)
        return reader, writer


class Worker:
    def __init__(self, door, port, path, limit, kind):
        self._door, self._port, self._path, self._limit = int(door), int(port), path, int(limit)
        self._awaits = kind == "tasks"
        self._run = shardpool.run if self._awaits else run_here
        self._min_total = 0
        self._begin()

    def _begin(self):
        self._leases, self._threads, self._waits = [], [], []
        self._resting = threading.Event()
        self._line = socket.create_connection((HOST, self._door)).makefile("rw")
        print(os.getpid(), file=self._line, flush=True)

    @cached_property
    def _pool(self):
        kind, manager = (AsyncPool, Awaiting) if self._awaits else (Pool, Blocking)
        options = {"budget": self._budget, "acquire_timeout": None, "min_total": self._min_total}
        return kind(manager(HOST, self._port), **options)

    @cached_property
    def _budget(self):
        return Budget(self._limit, path=self._path)

    def source(self):
        return shardpool.__file__

    def import_settings(self):
        return self._budget.path

    def become(self, user):
        "".encode("idna")  # the first release imports it late, from where the user may not read
        os.setgid(user)
        os.setuid(user)

    def keep(self, min_total):
        self._min_total = min_total
        self._pool.wait()

    def discard(self):
        self._pool.acquire().discard()

    def readings(self):
        """How often this process has read all the records, since the first call."""
        file = sys.modules["shardpool._budget.file"].BudgetFile
        if not hasattr(file, "readings"):
            file.readings, records = [], file.records
            file.records = lambda self: file.readings.append(None) or records(self)
        return len(file.readings)

    def bind(self, names):
        self._bound = [socket.socket(socket.AF_UNIX, kind) for _, kind in names]
        for sock, (name, kind) in zip(self._bound, names, strict=True):
            sock.bind(f"\0shardpool-{name}")
            if kind == socket.SOCK_STREAM:
                sock.listen()

    def ask_for_the_file(self, name):
        with socket.socket(socket.AF_UNIX) as line, suppress(OSError):
            line.connect(f"\0shardpool-{name}")
            line.send(b"f")
            return len(socket.recv_fds(line, 1, 1)[1])
        return 0

    def ask_for_the_holders(self, name):
        with socket.socket(socket.AF_UNIX) as line, suppress(OSError):
            line.connect(f"\0shardpool-{name}")
            line.send(b"h")
            return line.recv(65536).decode()
        return ""

    def serve(self):
        while order := self._line.readline():
            name, *args = json.loads(order)
            pid = os.getpid()
            try:
                reply = getattr(self, name)(*args), None
            except Exception:
                reply = None, traceback.format_exc()
            if pid == os.getpid():
                print(json.dumps(reply), file=self._line, flush=True)
        os._exit(0)

    def hold(self, count, timeout=10):
        """Take that many more leases. Gives the seconds that it took, or the timeout's message."""

        async def take():
            for _ in range(count):
                self._leases.append(await done(self._pool.acquire(timeout)))

        began = time.monotonic()
        try:
            self._run(take())
        except PoolTimeout as error:
            return str(error)
        return time.monotonic() - began

    def release(self):
        async def release():
            while self._leases:
                await done(self._leases.pop().release())

        self._run(release())

    def load(self, callers, seconds=0.002):
        """Start callers who each hold a connection for that long, again and again."""

        async def call():
            while not self._resting.is_set():
                asked = time.monotonic()
                async with block(pool.acquire()):
                    self._waits.append(time.monotonic() - asked)
                    await pause(seconds)

        async def together():
            await asyncio.gather(*(call() for _ in range(callers)))

        pool = self._pool
        jobs = (
            [(asyncio.run, together())]
            if self._awaits
            else [(run_here, call()) for _ in range(callers)]
        )
        for run, script in jobs:
            self._threads.append(thread := threading.Thread(target=run, args=[script], daemon=True))
            thread.start()

    def rest(self):
        self._resting.set()
        while self._threads:
            self._threads.pop().join()
        self._resting.clear()

    def waits(self):
        """How many checkouts `load` has made since the last call, and the longest wait."""
        waits, self._waits = self._waits, []
        return len(waits), max(waits, default=0)

    def metrics(self):
        return asdict(self._pool.metrics())

    def close(self):
        async def close():
            return await done(self._pool.close(wait=10))

        return self._run(close())

    def read_the_file(self):
        Path(self._path).read_bytes()

    def wake_ups(self):
        """How often the budget's thread has gone to sleep."""
        [thread] = [each for each in threading.enumerate() if each.name == "shardpool-budget"]
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
        return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

    def split(self, how):
        if not (os.fork if how == "python" else ctypes.PyDLL(None).fork)():
            self._inherited = self._leases, self._line
            self._begin()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This process")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children are reaped
    Worker(*sys.argv[1:]).serve()
