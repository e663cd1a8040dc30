"""Which worker's loop gets the next coroutine."""

from collections import deque
from collections.abc import Callable
from time import monotonic

from .loop_queue import LoopQueue

_PAUSE = 0.001  # seconds between two coroutines that end a burst
_LONGEST_TURN = 64


class RoundRobin:
    """Loops take turns, and a further one is started only when the next is busy.

    Waking a loop costs more than a small coroutine. So turns lengthen as a burst goes on, though
    never beyond half a loop's even share of it so far. Guarded by the workers' lock.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._queues: deque[LoopQueue] = deque()  # the one whose turn it is comes last
        self._burst = 0  # coroutines since the last pause
        self._latest = 0.0
        self._left = 0  # of this turn

    def next(self, queue_of: Callable[[int], LoopQueue]) -> LoopQueue:
        queues, moment = self._queues, monotonic()
        if moment - self._latest > _PAUSE:
            self._burst = self._left = 0
        self._latest = moment
        self._burst += 1
        self._left -= 1
        if self._left <= 0:
            if len(queues) < self._size and (not queues or queues[0].busy):
                queues.appendleft(queue_of(len(queues)))
            queues.rotate(-1)
            self._left = min(self._burst // (2 * self._size), _LONGEST_TURN)
        return queues[-1]
