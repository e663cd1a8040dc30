"""A periodic call on an event loop."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextvars import Context

from ..fork import OnCollect, note_woken
from .companions import Claim


def post(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> bool:
    """From any thread, have `loop` make a call in an empty context. False if it is closed."""
    try:
        loop.call_soon_threadsafe(call, *args, context=Context())
    except RuntimeError:
        return False
    return True


class Ticker:
    """Calls the method `tick` every `period` (or `once`), on a loop or on that of a kept claim.

    `dropped` is called if the loop lets go of the timer, as it does when it is closed or collected,
    of which it gives no other sign. Until then the loop keeps `dropped` alive.
    """

    def __init__(
        self,
        where: asyncio.AbstractEventLoop | Claim,
        period: float,
        tick: Callable[[], object],
        dropped: Callable[[], object] | None = None,
        *,
        once: bool = False,
    ) -> None:
        self._loop = where.loop if isinstance(where, Claim) else where
        self._period, self._once = period, once
        self._tick = weakref.WeakMethod(tick)
        self._stopped = False  # set by any thread
        self._timer: weakref.ref[asyncio.TimerHandle] | None = None  # used only on the loop
        self._post(self._arm, (where, dropped and OnCollect(lambda: self._stopped or dropped())))

    def stop(self) -> None:
        self._stopped = True
        self._post(self._cancel)

    def _post(self, call: Callable[..., object], *args: object) -> None:
        ids: list[int] = []
        if post(self._loop, call, *args) and self._loop is not asyncio._get_running_loop():
            post(self._loop, lambda: ids.append(threading.get_native_id()))
            note_woken(ids)

    def _arm(self, kept: object) -> None:
        if not self._stopped:
            self._timer = weakref.ref(self._loop.call_later(self._period, self._fire, kept))

    def _fire(self, kept: object) -> None:
        if (tick := self._tick()) is not None:
            if not self._once:
                self._arm(kept)
            tick()

    def _cancel(self) -> None:
        if self._timer is not None and (timer := self._timer()) is not None:
            timer.cancel()
