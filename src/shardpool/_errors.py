"""The errors that a pool raises on its own account. What a dial raises is never wrapped."""


class PoolError(Exception):
    """The base of a pool's own errors. Raised itself by a lease that is used after its end."""


class PoolTimeout(PoolError, TimeoutError):
    """No connection came in time. Also a `TimeoutError`; the last dial error is its cause."""


class PoolClosed(PoolError):
    """The pool was closed before or during the call."""


class TooManyWaiters(PoolError):
    """The call would have had to queue, and `max_waiters` callers already do."""
