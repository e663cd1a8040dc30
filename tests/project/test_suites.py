"""No test is left out: each module is in one suite, and `nox` runs each suite in full."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.pages import ROOT
from tests.support.suites import SUITES, suite_of

MODULES = sorted((ROOT / "tests").rglob("test_*.py"))
ON_REQUEST = {"apps"}  # it installs the latest releases of other projects


def run_in_full_by_default():
    for session in ast.parse((ROOT / "noxfile.py").read_text()).body:
        decorators = " ".join(map(ast.unparse, getattr(session, "decorator_list", ())))
        if "nox.session" in decorators and "default=False" not in decorators:
            for call in ast.walk(session):
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".pytest"):
                    narrowed = {"only", "brief"} & {keyword.arg for keyword in call.keywords}
                    yield None if narrowed else call.args[0].value


def test_a_default_session_runs_each_suite_in_full():
    assert set(map(suite_of, MODULES)) == set(SUITES)
    assert set(SUITES) - set(run_in_full_by_default()) == ON_REQUEST


def test_only_the_projects_of_others_are_left_to_a_request():
    on_request = [module for module in MODULES if suite_of(module) in ON_REQUEST]
    assert on_request == [module for module in MODULES if module.parent == ROOT / "tests" / "apps"]


def test_each_module_with_tests_is_named_so_that_it_is_collected():
    paths = set((ROOT / "tests").rglob("*.py")) - set(MODULES)
    assert [path for path in paths if re.search("^def test_", path.read_text(), re.M)] == []


@pytest.mark.parametrize(("suite", "other"), [("main", "gevent"), ("gevent", "main")])
def test_a_run_collects_one_suite_and_says_what_it_left(suite, other):
    command = [sys.executable, "-m", "pytest", "--co", "-q", f"--suite={suite}", "tests/runtime"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    collected = re.findall(r"^(\S+)::", printed, re.MULTILINE)
    assert {suite_of(ROOT / module) for module in collected} == {suite}
    assert f"modules left to --suite={other}" in printed
