"""`max_tasks`: the places that the loops of one pool share."""

import threading
from typing import Protocol


class Claimant(Protocol):
    def oldest_ticket(self) -> int: ...

    def grant(self) -> None: ...


class TaskLimit:
    """Only loops call it, so no signal can cut a call short and lose a place."""

    def __init__(self, places: int) -> None:
        self._lock = threading.Lock()  # guards the rest
        self._free = places
        self._waiting: list[Claimant] = []

    def acquire(self, claimant: Claimant) -> bool:
        """Take a place, or else be granted one later."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            self._waiting.append(claimant)
            return False

    def release(self) -> None:
        with self._lock:
            if not self._waiting:
                self._free += 1
                return
            heir = min(self._waiting, key=lambda claimant: claimant.oldest_ticket())
            self._waiting.remove(heir)
        heir.grant()
