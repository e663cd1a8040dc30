"""A pytest plugin that fails the run unless each process has imported the sanitized extension."""

import os
import sys

import pytest

import shardpool


def pytest_configure():
    wanted = os.environ["SANITIZED_EXTENSION"]
    found = getattr(sys.modules.get("shardpool._engine._native"), "__file__", None)
    if shardpool.engine != "native" or found != wanted:
        raise pytest.UsageError(f"the extension in use is {found}, not the sanitized {wanted}")
