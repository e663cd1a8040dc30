"""What is done for every job and item, in C and in Python. The Python twin documents both."""

from typing import TYPE_CHECKING

from ... import _engine

if TYPE_CHECKING or _engine.name != "native":
    from .batch import BatchBase, Tally
    from .job import JobBase
else:
    from ..._engine._native import BatchBase, JobBase, Tally

__all__ = ["BatchBase", "JobBase", "Tally"]
