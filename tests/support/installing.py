"""What it takes to install shardpool outside the checkout."""

import os
import shutil
import subprocess
import sys

from tests.support.pages import ROOT


def run(*command, cwd, **variables):
    ours = ("SHARDPOOL_ENGINE", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit_sources(copy):
    """Make a git repository of the sources as they are now, with nothing built in it."""
    built = shutil.ignore_patterns("*.so", "*.pyd", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", copy / "src", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=tests", "-c", "user.email=", "commit", "-qm", "Copy", cwd=copy)
    return copy


def empty_environment(directory):
    """Make a virtual environment with no package in it. Return its Python, and a pip for it."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    python = str(directory / "env" / "bin" / "python")
    return python, [sys.executable, "-m", "pip", "--python", python]
