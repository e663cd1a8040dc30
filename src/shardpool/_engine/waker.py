"""What wakes a waiter."""

from typing import Any, Protocol


class Waker(Protocol):
    """How one caller sleeps until there is news. It may wake for nothing."""

    def wake(self) -> None:
        """End the caller's wait, or else its next. Safe from any thread."""

    def wait(self, seconds: float) -> Any:
        """A step that ends at the next wake, or after `seconds`."""
