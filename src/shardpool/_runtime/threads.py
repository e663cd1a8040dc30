"""What all of our threads share: the interpreter that they run in, and when they cannot start."""

import ctypes
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

KNOWN_INTERPRETER = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
"""Whether the tests have run on its internals. On any other, nothing touches them."""


def _is_main_interpreter() -> bool:
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p)
    ours, main = (pointer((f"PyInterpreterState_{x}", ctypes.pythonapi))() for x in ("Get", "Main"))
    return bool(ours == main)


# It gets no signals, and may be destroyed whenever its pools are closed, so no thread lingers.
in_subinterpreter = not _is_main_interpreter()
exiting: list[None] = []  # filled as a subinterpreter ends; from then on we start no thread


def is_shortage(error: BaseException) -> bool:
    """Whether the process had no thread or descriptor to spare. A signal's error is neither."""
    if isinstance(error, OSError):
        return error.errno is not None
    return isinstance(error, RuntimeError) and "thread" in str(error)


def unless_short(start: Callable[[], T]) -> T | None:
    try:
        return start()
    except (OSError, RuntimeError) as error:
        if is_shortage(error):
            return None
        raise
