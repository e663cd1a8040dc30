"""A periodic call on an event loop."""

import asyncio
import weakref
from collections.abc import Callable

from ..fork import OnCollect
from ..lost_threads import note_woken
from .companions import Claim
from .thread import Loop, post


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
        if post(loop := self._loop, call, *args) and isinstance(loop, Loop):
            note_woken([loop.thread.native_id or 0])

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
