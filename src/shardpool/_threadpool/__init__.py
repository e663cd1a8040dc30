"""The thread pool: `executor` is public, `workers` run functions, and `loop_queue` coroutines."""

from .executor import ThreadPool

__all__ = ["ThreadPool"]
