"""A periodic call on an event loop, which keeps nothing of a pool alive."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextvars import Context

from .process import OnCollect
from .quiesce import note_woken


def post(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> bool:
    """From any thread, have `loop` make a call in an empty context. False if it is closed."""
    try:
        loop.call_soon_threadsafe(call, *args, context=Context())
    except RuntimeError:
        return False
    return True


def _weakly(method: Callable[[], object]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call


class Ticker:
    """Calls the method `tick` every `period`, and `dropped` when the loop lets go of the timer.

    A loop does that when it is closed, and it gives no other sign of that.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        period: float,
        tick: Callable[[], object],
        dropped: Callable[[], object] | None = None,
    ) -> None:
        self._loop = loop
        self._period = period
        self._tick = weakref.WeakMethod(tick)
        self._stopped = False  # set by any thread
        self._timer: weakref.ref[asyncio.TimerHandle] | None = None  # used only on the loop
        self._post(self._arm, dropped and OnCollect(_weakly(dropped)))

    def stop(self) -> None:
        self._stopped = True
        self._post(self._cancel)

    def _post(self, call: Callable[..., object], *args: object) -> None:
        ids: list[int] = []
        if post(self._loop, call, *args) and self._loop is not asyncio._get_running_loop():
            post(self._loop, lambda: ids.append(threading.get_native_id()))
            note_woken(ids)

    def _arm(self, watch: OnCollect | None) -> None:
        if not self._stopped:
            self._timer = weakref.ref(self._loop.call_later(self._period, self._fire, watch))

    def _fire(self, watch: OnCollect | None) -> None:
        if (tick := self._tick()) is not None:
            self._arm(watch)
            tick()

    def _cancel(self) -> None:
        if self._timer is not None and (timer := self._timer()) is not None:
            timer.cancel()
