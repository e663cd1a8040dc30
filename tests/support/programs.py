"""Runs the programs in `apps`, and others beside them."""

import os
import subprocess
import sys
from pathlib import Path

APPS = Path(__file__).parent / "apps"


def python(*arguments, env, cwd=APPS, status=0):
    """Run Python with warnings as errors, check its exit status, and return the process."""
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]  # On fork.
    done = subprocess.run(
        [sys.executable, *warnings, *arguments],
        env=os.environ | env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
