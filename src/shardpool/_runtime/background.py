"""Daemon threads that make blocking calls for others: helpers, and the main thread's shield.

Nothing here takes a lock, so a finalizer may enter at any point. A forked child starts with none.
"""

import threading
from _thread import start_new_thread
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any

from .lost_threads import safe_to_lose
from .process import in_forked_child
from .quiesce import note_woken, wait_until_asleep

LINGER = 2.0
"""Seconds that a helper waits for more work before it ends."""

_Job = tuple[str, Callable[[], object]]


def _start_bare(target: Callable[..., object], *args: object) -> bool:
    """Start a thread without `threading`, whose lock an interrupted main thread may be holding.

    That can fail, as during interpreter exit on 3.12.
    """
    try:
        start_new_thread(target, args)
    except RuntimeError:
        return False
    return True


def _start_named(name: str, ids: list[int], target: Callable[..., object], *args: object) -> None:
    """From a bare thread, start one that has a name, or else do its work. Fills in their `ids`."""
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        ids.append(threading.get_native_id())
        target(*args)
    else:
        ids += threading.get_native_id(), thread.native_id or 0


class _Helpers:
    """As many threads as there are calls in flight, so that a hung one holds up no other."""

    def __init__(self) -> None:
        # Idle helpers' mailboxes and native ids. Whoever removes one owns that helper's next job.
        self._idle: dict[SimpleQueue[_Job], int] = {}

    def submit(self, name: str, call: Callable[[], object]) -> None:
        try:
            mailbox, native_id = self._idle.popitem()
            ids = [native_id]
        except KeyError:
            mailbox, ids = SimpleQueue(), []
            if not _start_bare(_start_named, name, ids, self._serve, mailbox):
                Context().run(call)
                return
        note_woken(ids)
        mailbox.put((name, call))

    @safe_to_lose()
    def _serve(self, mailbox: SimpleQueue[_Job]) -> None:
        job: _Job | None = mailbox.get()
        while job is not None:
            threading.current_thread().name = job[0]
            Context().run(job[1])
            job = None
            self._idle[mailbox] = threading.get_native_id()
            try:
                job = mailbox.get(timeout=LINGER)
            except Empty:
                if self._idle.pop(mailbox, "taken") == "taken":
                    job = mailbox.get()


class _Shield:
    """Runs the main thread's calls, in order, where no signal handler can cut them short."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._serving = threading.Lock()  # held for good by the one thread that serves
        self._native_id = 0  # written by that thread, before its first answer

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        if not self._serving.locked() and not _start_bare(self._serve):
            return function(*args)
        reply: SimpleQueue[Any] = SimpleQueue()
        self._calls.put((function, args, reply))
        result, error = reply.get()
        wait_until_asleep([self._native_id])
        if error is not None:
            raise error
        return result

    @safe_to_lose()
    def _serve(self) -> None:
        if self._serving.acquire(blocking=False):  # an interrupted start may have made two of us
            self._native_id = threading.get_native_id()
            while True:
                self._answer(*self._calls.get())

    @staticmethod
    def _answer(
        function: Callable[..., Any], args: tuple[Any, ...], reply: SimpleQueue[Any]
    ) -> None:
        try:
            reply.put((function(*args), None))
        except BaseException as error:
            reply.put((None, error))


def _reset() -> None:
    global _helpers, _shield
    _helpers, _shield = _Helpers(), _Shield()


# Replaced only by a fork hook. Callers come through a pool, which has seen to that.
_helpers, _shield = _Helpers(), _Shield()
in_forked_child(_reset)


def on_helper(name: str, call: Callable[[], object]) -> None:
    """Make `call` on a helper thread called `name`, in an empty context."""
    _helpers.submit(name, call)


def shielded(function: Callable[..., Any], *args: object) -> Any:
    """Call `function` and wait. If a signal interrupts the wait, the call still finishes."""
    return _shield.call(function, *args)
