"""Threads that use a pool on a test's orders, so that one test serves `Pool` and `AsyncPool`."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import Future
from queue import SimpleQueue

from tests.support.threads import PATIENCE


class Actor:
    """Calls that begin with `start` give a future. The rest wait for the result."""

    def __init__(self, pool, backend):
        self.pool, self.backend = pool, backend
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def do(self, function, *args):
        return self.start(function, *args).result(PATIENCE)

    def start_acquire(self, *timeout):
        return self.start(self.pool.acquire, *timeout, then=self._hold)

    def acquire(self, *timeout):
        return self.start_acquire(*timeout).result(PATIENCE)

    def start_end(self, lease, how="release", *args):
        lease.conn.holder = None
        return self.start(getattr(lease, how), *args)

    def release(self, lease):
        return self.start_end(lease).result(PATIENCE)

    def discard(self, lease):
        return self.start_end(lease, "discard").result(PATIENCE)

    def start_exit(self, lease, error=None):
        """Leave the lease's `with` block: cleanly, or by `error`."""
        return self.start_end(lease, self.exit_method, error and type(error), error, None)

    def exit(self, lease, error=None):
        return self.start_exit(lease, error).result(PATIENCE)

    def use(self, count=1):
        """Hold `count` connections at once, release them in order, and give them."""
        leases = [self.acquire() for _ in range(count)]
        conns = [lease.conn for lease in leases]
        for lease in leases:
            self.release(lease)
        return conns

    def local(self):
        return self.do(lambda: (self.pool.local_size(), self.pool.local_idle()))

    def _hold(self, lease):
        self.backend.hold(lease.conn, self)


class ThreadActor(Actor):
    exit_method = "__exit__"

    def __init__(self, pool, backend):
        self._orders = SimpleQueue()
        super().__init__(pool, backend)

    def start(self, function, *args, then=id):
        self._orders.put((future := Future(), function, args, then))
        return future

    def end(self):
        self._orders.put(None)
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()

    def _serve(self):
        while order := self._orders.get():
            self._obey(*order)
            del order

    @staticmethod
    def _obey(future, function, args, then):
        try:
            then(result := function(*args))
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class LoopActor(Actor):
    """Each order is a task of one `asyncio.run`."""

    exit_method = "__aexit__"

    def __init__(self, pool, backend):
        started = self._started = Future()
        super().__init__(pool, backend)
        self.loop, self._ending = started.result(PATIENCE)

    def start(self, function, *args, then=id):
        async def obey():
            result = function(*args)
            if inspect.isawaitable(result):
                result = await result
            then(result)
            return result

        def settle(task):
            if task.cancelled():
                future.cancel()
                future.set_running_or_notify_cancel()
            elif task.exception():
                future.set_exception(task.exception())
            else:
                future.set_result(task.result())

        def spawn():
            tasks.append(self.loop.create_task(obey()))
            tasks[0].add_done_callback(settle)

        future, tasks = Future(), []
        future.interrupt = lambda: self.loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        self.loop.call_soon_threadsafe(spawn)
        return future

    def end(self):
        with contextlib.suppress(RuntimeError):  # an earlier call has closed the loop
            self.loop.call_soon_threadsafe(self._ending.set)
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()

    def _serve(self):
        async def main():
            ending = asyncio.Event()
            self._started.set_result((asyncio.get_running_loop(), ending))
            await ending.wait()

        asyncio.run(main())
