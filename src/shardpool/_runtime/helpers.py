"""Daemon threads that make blocking calls for others.

Nothing here waits for a lock, so a finalizer may enter at any point. Every change to a container is
one atomic call. A forked child starts with no helpers.
"""

import _thread
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from . import threads
from .fork import OnCollect, PerProcess
from .lost_threads import note_woken, safe_to_lose, wait_until_asleep

LINGER = 0 if threads.in_subinterpreter else 2.0
"""Seconds that a helper waits for more work before it ends."""

RETRY = 0.02
"""Seconds between attempts to start a thread, while none can be started."""

_Call = Callable[[], object]

log = logging.getLogger("shardpool")


def _start_bare(target: Callable[..., object], *args: object) -> bool:
    """Start a thread without `threading`, whose lock an interrupted main thread may be holding."""
    start = partial(_thread.start_new_thread, target, args)
    return not threads.exiting and threads.unless_short(start) is not None


class _Helpers:
    """As many threads as there are calls in flight, so that a hung one holds up no other."""

    def __init__(self) -> None:
        self._calls: deque[tuple[str, _Call]] = deque()
        self._idle: dict[SimpleQueue[None], int] = {}  # wakers, and their threads' native ids
        self._unstaffed: list[None] = []  # as its length, the calls that found no thread
        self._warned = False  # of this shortage; a race only repeats the warning
        self._in_reserve = threading.Lock()  # held by the one idle helper that does not end
        self.reservations: list[None] = []

    def submit(self, name: str, call: _Call) -> None:
        self._calls.append((name, call))
        if not self._staff():
            self._unstaffed.append(None)

    def retry(self) -> bool:
        while self._unstaffed and (not self._calls or self._staff()):
            with suppress(IndexError):
                self._unstaffed.pop()
        short, warned = bool(self._unstaffed), self._warned
        self._warned = short
        if short and not warned:
            log.warning("a pool's dial or close waits, as no thread can start")
        return short

    def end_reservation(self) -> None:
        self.reservations.pop()
        if not self.reservations:
            self.wake_all()

    def wake_all(self) -> None:
        for waker in self._idle.copy():
            if self._idle.pop(waker, None) is not None:
                waker.put(None)

    def _staff(self) -> bool:
        """See that one more helper looks for a call."""
        try:
            waker, native_id = self._idle.popitem()
        except KeyError:
            ids: list[int] = []
            if started := _start_bare(self._start_named, ids):
                note_woken(ids)
            return started
        note_woken([native_id])
        waker.put(None)
        return True

    def _start_named(self, ids: list[int]) -> None:
        """From a bare thread, start one that has a name, or else do its work."""
        thread = threading.Thread(target=self._serve, name="shardpool-helper", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            ids.append(threading.get_native_id())
            self._serve()
        else:
            ids += threading.get_native_id(), thread.native_id or 0

    @safe_to_lose()
    def _serve(self) -> None:
        waker: SimpleQueue[None] = SimpleQueue()
        while self._make_a_call() or self._rest(waker):
            pass

    def _make_a_call(self) -> bool:
        try:
            threading.current_thread().name, call = self._calls.popleft()
        except IndexError:
            return False
        Context().run(call)
        return True

    def _rest(self, waker: SimpleQueue[None]) -> bool:
        """Wait to be woken. False means that this helper is to end."""
        self._idle[waker] = threading.get_native_id()
        # We list ourselves and then look; whoever finds no helper has listed the call before.
        if not (self._calls or threads.exiting) and self._sleep(waker):
            return True
        if self._idle.pop(waker, None) is None:  # someone has just chosen us
            waker.get()
            return True
        return bool(self._calls)

    def _sleep(self, waker: SimpleQueue[None]) -> bool:
        in_reserve = self._in_reserve.acquire(blocking=False)  # before we read `reservations`
        try:
            waker.get(timeout=None if in_reserve and self.reservations else LINGER)
        except Empty:
            return False
        finally:
            if in_reserve:
                self._in_reserve.release()
        return True


_helpers = PerProcess(_Helpers)


def on_helper(name: str, call: _Call) -> None:
    """Make `call` on a thread called `name`, in an empty context, as soon as there is a thread."""
    _helpers().submit(name, call)


def retry_helpers() -> bool:
    """For a caller who waits: find threads for calls that had none. True if one still lacks it."""
    return _helpers().retry()


def wake_helpers() -> None:
    _helpers().wake_all()


class Reservation(OnCollect):
    """While one exists, the last helper stays, so a process at its limit of threads can dial."""

    __slots__ = ()

    def __init__(self) -> None:
        _helpers().reservations.append(None)
        super().__init__(_helpers().end_reservation)


class BoundedCalls:
    """Makes calls on helpers, at most so many at once. The rest wait, in order."""

    def __init__(self, most: int) -> None:
        self._calls: deque[_Call] = deque()
        self._free = [None] * most  # popping one is the right to a helper

    def submit(self, name: str, call: _Call) -> None:
        self._calls.append(call)
        self._staff(name)

    def _staff(self, name: str) -> None:
        try:
            self._free.pop()
        except IndexError:
            return
        on_helper(name, partial(self._drain, name))

    def _drain(self, name: str) -> None:
        try:
            while (call := self._next()) is not None:
                Context().run(call)
                del call
        finally:
            self._free.append(None)  # and then look again, as `submit` may have found no turn
            if self._calls:
                self._staff(name)

    def _next(self) -> _Call | None:
        with suppress(IndexError):
            return self._calls.popleft()
        return None


class _Shield:
    """The helper that makes the main thread's calls, in order, where no signal cuts them short."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._serving = threading.Lock()  # held for good by the one thread that serves
        self._native_id = 0  # written by that thread, before its first answer

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        if threads.in_subinterpreter or not (self._serving.locked() or _start_bare(self._serve)):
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


_shield = PerProcess(_Shield)


def shielded(function: Callable[..., Any], *args: object) -> Any:
    """Call `function` and wait. If a signal interrupts the wait, the call still finishes.

    Where no thread can start, the caller makes the call itself.
    """
    return _shield().call(function, *args)
