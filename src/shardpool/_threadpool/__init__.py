"""The thread pool: `executor` is its face, `crew` runs functions and `lane` runs coroutines."""

from .executor import ThreadPool

__all__ = ["ThreadPool"]
