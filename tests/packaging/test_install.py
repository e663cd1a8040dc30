"""Install outside the checkout, as users do, and run the README's first snippet."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.pages import ROOT, promised_output, snippets

pytestmark = pytest.mark.timeout(300)


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "SHARDPOOL_ENGINE"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, with nothing built in it."""
    copy = tmp_path_factory.mktemp("repository")
    built = shutil.ignore_patterns("*.so", "*.pyd", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", copy / "src", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=tests", "-c", "user.email=", "commit", "-qm", "Copy", cwd=copy)
    return copy


def engine_after_installing(source, directory, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    python = str(directory / "env" / "bin" / "python")
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-cache-dir", source, cwd=directory, **variables)
    assert run(*pip, "freeze", cwd=directory).count("\n") == 1  # no dependency came with it
    snippet = snippets(ROOT / "README.md")[0]
    probe = "import shardpool, sys; print(shardpool.engine, sys._is_gil_enabled())"
    *printed, engine = run(
        python, "-Werror", "-c", f"{snippet}\n{probe}", cwd=directory
    ).splitlines()
    assert printed == promised_output(snippet) != []
    assert "size" in run(str(directory / "env" / "bin" / "shardpool"), "--help", cwd=directory)
    return engine


def test_a_wheel_built_from_the_sdist_is_native_and_typed(repository, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", repository, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "shardpool/py.typed" in archive.namelist()
    assert engine_after_installing(wheel, tmp_path) == "native False"


def test_a_git_url_installs_the_native_engine(repository, tmp_path):
    assert engine_after_installing(f"git+{repository.as_uri()}", tmp_path) == "native False"


def test_with_no_compiler_it_runs_on_the_python_engine(repository, tmp_path):
    source, missing = f"git+{repository.as_uri()}", str(tmp_path / "no-compiler")
    assert engine_after_installing(source, tmp_path, CC=missing) == "atomics False"
