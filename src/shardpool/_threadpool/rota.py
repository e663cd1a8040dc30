"""Which worker's loop gets the next coroutine."""

from collections import deque
from collections.abc import Callable
from time import monotonic

from .lane import Lane

_PAUSE = 0.001  # seconds between two coroutines that end a burst
_LONGEST_TURN = 64


class Rota:
    """Loops take turns, and a further one is started only when the next is busy.

    Waking a loop costs more than a small coroutine. So turns lengthen as a burst goes on, though
    never beyond half a loop's even share of it so far. Guarded by the crew's lock.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._lanes: deque[Lane] = deque()  # the one whose turn it is comes last
        self._burst = 0  # coroutines since the last pause
        self._latest = 0.0
        self._left = 0  # of this turn

    def next(self, lane_of: Callable[[int], Lane]) -> Lane:
        lanes, moment = self._lanes, monotonic()
        if moment - self._latest > _PAUSE:
            self._burst = self._left = 0
        self._latest = moment
        self._burst += 1
        self._left -= 1
        if self._left <= 0:
            if len(lanes) < self._size and (not lanes or lanes[0].unsettled):
                lanes.appendleft(lane_of(len(lanes)))
            lanes.rotate(-1)
            self._left = min(self._burst // (2 * self._size), _LONGEST_TURN)
        return lanes[-1]
