"""Loads now what the standard library would import in the middle of a pool's work.

A thread that is importing holds the module's lock. A child that another thread forks just then
inherits that lock shut, and hangs for ever when it comes to the same import.
"""

import codecs
import concurrent.futures
import sysconfig
from contextlib import suppress
from importlib import import_module

_FOR_TRACEBACKS_AND_WARNINGS = "ast", "tokenize", "unicodedata", "_suggestions", "tracemalloc"
_FOR_HOST_NAMES_AND_STACKS = "idna", "punycode", "latin-1"


def preload() -> None:
    for module in _FOR_TRACEBACKS_AND_WARNINGS:
        with suppress(ImportError):  # not every version has each
            import_module(module)
    for codec in _FOR_HOST_NAMES_AND_STACKS:
        codecs.lookup(codec)
    _ = concurrent.futures.ThreadPoolExecutor  # on which a loop looks up host names
    sysconfig.get_config_vars()  # for diagnose()
