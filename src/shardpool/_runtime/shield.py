"""The thread that makes the main thread's calls, so that no signal handler can cut them short."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from . import threads
from .fork import PerProcess
from .lost_threads import safe_to_lose, wait_until_asleep


class _Shield:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._serving = threading.Lock()  # held for good by the one thread that serves
        self._native_id = 0  # written by that thread, before its first answer

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        if threads.in_subinterpreter or not (
            self._serving.locked() or threads.start_bare(self._serve)
        ):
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
