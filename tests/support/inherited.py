"""Containers as a forked child may find them: locked by a thread that it does not have."""

import ctypes
import sysconfig


def jam(*containers):
    """Leave each one's own lock shut for good. With the GIL they have none."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        for container in containers:
            ob_mutex = id(container) + ctypes.sizeof(ctypes.c_void_p) + 2
            ctypes.c_uint8.from_address(ob_mutex).value = 1
