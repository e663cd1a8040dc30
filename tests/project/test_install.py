"""Install outside the checkout, as users do, and run a snippet that needs no server."""

import sys
import zipfile

import pytest

from tests.support.installing import commit_sources, empty_environment, run
from tests.support.pages import ROOT, promised_output, snippets

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return commit_sources(tmp_path_factory.mktemp("repository"))


def engine_after_installing(source, directory, **variables):
    python, pip = empty_environment(directory)
    run(*pip, "install", "--no-cache-dir", source, cwd=directory, **variables)
    assert run(*pip, "freeze", cwd=directory).count("\n") == 1  # no dependency came with it
    snippet = snippets(ROOT / "docs" / "pools.md")[0]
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
