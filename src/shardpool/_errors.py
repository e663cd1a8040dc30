"""The errors that a pool raises on its own account. What a dial raises is never wrapped."""


class PoolError(Exception):
    """The base of every error that shardpool raises."""


class PoolTimeout(PoolError, TimeoutError):
    """No connection could be had in time. The last dial error, if any, is its `__cause__`."""


class PoolClosed(PoolError):
    """The pool was closed before or during the call."""


class TooManyWaiters(PoolError):
    """The call would have had to queue, and `max_waiters` callers already do."""
