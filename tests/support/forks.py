"""The ways in which a process forks. Each gives the child's id, or 0 in the child."""

import ctypes
import os
import platform

_libc = ctypes.PyDLL(None)
_CLONE = {"x86_64": 56, "aarch64": 220}
_SIGCHLD = 17


def fork_in_c():
    """As uWSGI does: the C library's handlers run, and Python's hooks do not."""
    return _libc.fork()


def fork_by_system_call():
    """Nobody at all is told. Safe only while no other thread is inside the C library."""
    return _libc.syscall(*map(ctypes.c_long, (_CLONE[platform.machine()], _SIGCHLD, 0, 0, 0, 0)))


FORKS = {"python": os.fork, "c": fork_in_c, "system-call": fork_by_system_call}
