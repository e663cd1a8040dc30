"""One selector event loop on a daemon thread.

The loop runs in an empty context, holds its tasks strongly, and goes on whatever a task or callback
raises. Starting it is safe to repeat, so a start that a signal cut short, or that a finalizer
re-entered, is simply finished by the next caller. A forked child never finalizes an inherited loop.
"""

import asyncio
import contextvars
import selectors
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol
from weakref import ref

from .. import threads
from ..fork import in_forked_child, keep_forever, safe_to_lose
from ..locked import locked

# Every loop that is not yet closed. Any thread adds or discards, each in one atomic call.
_open_loops: set["_Loop"] = set()


def _renew_open_loops() -> None:
    global _open_loops
    keep_forever(_open_loops)
    _open_loops = set()


in_forked_child(_renew_open_loops)


class User(Protocol):
    @property
    def needs_loop(self) -> bool: ...


def add_user(loop: asyncio.AbstractEventLoop, user: User) -> None:
    """If `loop` is one of ours, keep it running while `user`, which is held weakly, needs it."""
    if isinstance(loop, _Loop):
        loop.users.add(ref(user, loop.users.discard))


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        selector = selectors.DefaultSelector()
        try:
            super().__init__(selector)
        except OSError:  # there were no descriptors for its waker
            selector.close()
            raise
        self._held_tasks: set[asyncio.Task[Any]] = set()  # the loop's thread only
        # In a subinterpreter, one that has run only timers is kept clear of asyncio's list of
        # tasks, which 3.11 shares between interpreters, and loses with the first to end.
        self.may_have_tasks = not threads.in_subinterpreter  # only ever set
        # What needs it besides its tasks. Each is added on the loop, and removes itself atomically.
        self.users: set[ref[User]] = set()
        _open_loops.add(self)

    def __del__(self) -> None:
        """Do nothing: only a loop that is closed, or was never fully built, is collected."""

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self.may_have_tasks = True
        self._held_tasks.add(task)
        task.add_done_callback(self._held_tasks.discard)
        return task

    def close(self) -> None:
        super().close()
        _open_loops.discard(self)

    def run_until(self, finished: Callable[[], bool]) -> None:
        while not finished():
            try:
                self.run_forever()
            except (SystemExit, KeyboardInterrupt):
                # asyncio lets these two out of a task, after storing them as its outcome.
                pass

    async def wind_down(self) -> None:
        await self._cancel_other_tasks()
        await self.shutdown_asyncgens()
        await self._cancel_other_tasks()
        # A thread pool ends only after its loops, of which this may be one. `close` dismisses it.
        if not hasattr(self._default_executor, "_runs_loops"):  # type: ignore[attr-defined]
            await self.shutdown_default_executor()

    async def _cancel_other_tasks(self) -> None:
        if others := asyncio.all_tasks(self) - {asyncio.current_task(self)}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)


class LoopThread:
    """A loop and its thread, neither of which exists before the first `start()`.

    `on_thread` is called on that thread, with this object, before the loop runs.
    """

    def __init__(self, name: str, on_thread: Callable[["LoopThread"], object]) -> None:
        self._name = name
        self._on_thread = on_thread
        # Appended to under `_lock`. The first one counts: a finalizer can slip in another.
        self._made: list[_Loop] = []
        self._lock = threading.RLock()
        # Racing starters each start a thread. The one that takes `_running` runs the loop, and
        # puts itself in `_runner`; the others end at once.
        self._running = threading.Lock()
        self._runner: SimpleQueue[threading.Thread] = SimpleQueue()
        self._stopped = False  # set once, by `stop`
        self._stopping = False  # the loop's thread only
        # None until a thread is sure to run it. Every writer stores the same loop.
        self.loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> asyncio.AbstractEventLoop:
        """Return the loop, starting it if need be."""
        return self.loop or contextvars.Context().run(self._start)

    def stop(self) -> None:
        """Cancel what is left on the loop, close it and wait for its thread to end.

        Call it once, when nobody will call `start()` again.
        """
        self._stopped = True
        if self._made and not self._close_if_threadless():
            self._made[0].may_have_tasks = True
            self._made[0].call_soon_threadsafe(self._request_stop)
            self._runner.get().join()

    def in_use(self) -> bool:
        """Ask on the loop's own thread."""
        loop = self._made[0]
        needed = any(user.needs_loop for each in loop.users.copy() if (user := each()))
        return needed or (loop.may_have_tasks and bool(asyncio.all_tasks()))

    def stop_soon(self) -> None:
        """The same, without waiting. Any thread may call it, the loop's own too."""
        if self.loop is not None:
            with suppress(RuntimeError):  # it is closed already
                self.loop.call_soon_threadsafe(self._request_stop)
        elif self._made:
            self._close_if_threadless()

    def _close_if_threadless(self) -> bool:
        if threadless := self.loop is None and self._running.acquire(blocking=False):
            self._made[0].close()
        return threadless

    @locked
    def _make(self) -> _Loop:
        if not self._made:
            self._made.append(fresh := _Loop())
            if fresh is not self._made[0]:
                fresh.close()
        return self._made[0]

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = self._make()
        if self._stopped:  # by a signal handler, in the middle of this call
            self._close_if_threadless()
            raise RuntimeError("the event loop has been stopped")
        # Outside the lock: this waits for the new thread, where a finalizer may want the lock.
        threading.Thread(target=self._run, args=(loop,), name=self._name, daemon=True).start()
        self.loop = loop
        return loop

    @safe_to_lose()
    def _run(self, loop: _Loop) -> None:
        if not self._running.acquire(blocking=False):
            return
        self._runner.put(threading.current_thread())
        self.loop = loop
        self._on_thread(self)
        try:
            loop.run_until(lambda: self._stopping)
            if loop.may_have_tasks:
                winding_down = loop.create_task(loop.wind_down())
                winding_down.add_done_callback(lambda _: loop.stop())
                loop.run_until(winding_down.done)
        finally:
            loop.close()

    def _request_stop(self) -> None:
        self._stopping = True
        self._made[0].stop()
