"""One selector event loop on a daemon thread.

The loop runs in an empty context, holds its tasks strongly, and goes on whatever a task or callback
raises. A forked child never finalizes an inherited loop.
"""

import asyncio
import selectors
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol
from weakref import ref

from .. import threads
from ..fork import this_process
from ..lost_threads import safe_to_lose


def post(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> bool:
    """From any thread, have `loop` make a call in an empty context. False if it is closed."""
    try:
        loop.call_soon_threadsafe(call, *args, context=Context())
    except RuntimeError:
        return False
    return True


class User(Protocol):
    @property
    def needs_loop(self) -> bool: ...


def add_user(loop: asyncio.AbstractEventLoop, user: User) -> None:
    """If `loop` is one of ours, keep it running while `user`, which is held weakly, needs it."""
    if isinstance(loop, Loop):
        loop.users.add(ref(user, loop.users.discard))


class Loop(asyncio.SelectorEventLoop):
    """Making one starts its thread, which first calls `begin`. A failure leaves nothing behind."""

    def __init__(self, name: str, begin: Callable[["Loop"], object]) -> None:
        selector = selectors.DefaultSelector()
        try:
            super().__init__(selector)
        except OSError:  # there were no descriptors for its waker
            selector.close()
            raise
        # What needs it besides its tasks. Each is added on the loop, and removes itself atomically.
        self.users: set[ref[User]] = set()
        self._held_tasks: set[asyncio.Task[Any]] = set()  # the loop's thread only
        self._ending = False  # likewise
        # In a subinterpreter, one that has run only timers is kept clear of asyncio's list of
        # tasks, which 3.11 shares between interpreters, and loses with the first to end.
        self.may_have_tasks = not threads.in_subinterpreter  # only ever set
        self.thread = threading.Thread(target=self._serve, args=[begin], name=name, daemon=True)
        try:
            self.thread.start()
        except RuntimeError as error:
            if threads.is_shortage(error):
                self.close()
            raise

    def __del__(self) -> None:
        """Do nothing: only a loop that is closed, or was never fully built, is collected."""

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self.may_have_tasks = True
        self._held_tasks.add(task)
        task.add_done_callback(self._held_tasks.discard)
        return task

    def in_use(self) -> bool:
        """Ask on the loop."""
        needed = any(user.needs_loop for each in self.users.copy() if (user := each()))
        return needed or (self.may_have_tasks and bool(asyncio.all_tasks()))

    def end_soon(self) -> None:
        """From any thread: have it cancel what is left, and close."""
        post(self, self._end)

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            self.stop()

    @safe_to_lose()
    def _serve(self, begin: Callable[["Loop"], object]) -> None:
        (kept := this_process().kept).add(self)
        try:
            begin(self)
            self._run_until(lambda: self._ending)
            if self.may_have_tasks:
                winding_down = self.create_task(self._wind_down())
                winding_down.add_done_callback(lambda _: self.stop())
                self._run_until(winding_down.done)
        finally:
            self.close()
            kept.discard(self)

    def _run_until(self, finished: Callable[[], bool]) -> None:
        while not finished():
            # asyncio lets these two out of a task, after storing them as its outcome.
            with suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()

    async def _wind_down(self) -> None:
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
    """A `Loop` that does not exist before the first `start()`.

    A signal or a finalizer may cut into that call. Then two loops may be made, of which one ends at
    once. `on_thread` is called with this object on the thread of the other.
    """

    loop: Loop | None = None  # set once, by `setdefault`

    def __init__(self, name: str, on_thread: Callable[["LoopThread"], object]) -> None:
        self._name, self._on_thread = name, on_thread
        self._turn = threading.RLock()  # only saves racing starters from making a loop each
        self._stopped = False  # set once

    def start(self) -> Loop:
        """Return the loop, starting it if need be."""
        return self.loop or Context().run(self._start)

    def stop_soon(self) -> None:
        """Have the loop end. Any thread may call it, the loop's own too."""
        self._stopped = True  # before it looks, as a loop that is starting looks after
        if self.loop is not None:
            self.loop.end_soon()

    def stop(self) -> None:
        """The same, and wait for its thread."""
        if (loop := self.loop) is not None:
            loop.may_have_tasks = True
        self.stop_soon()
        if loop is not None:
            loop.thread.join()

    def _start(self) -> Loop:
        has_turn = self._turn.acquire(timeout=1)  # its holder may be waiting for this very thread
        try:
            loop = self.loop or self._choose(Loop(self._name, self._begin))
        finally:
            if has_turn:
                self._turn.release()
        if self._stopped:
            raise RuntimeError("the event loop has been stopped")
        return loop

    def _choose(self, loop: Loop) -> Loop:
        return vars(self).setdefault("loop", loop)  # type: ignore[no-any-return]

    def _begin(self, loop: Loop) -> None:
        if self._choose(loop) is loop and not self._stopped:
            self._on_thread(self)
        else:
            loop.end_soon()
