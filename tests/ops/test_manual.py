"""The pages for operators, and the API reference, keep up with the code."""

import inspect
import pkgutil
import re
from dataclasses import fields
from pathlib import Path

import pytest

from shardpool import Config, Metrics, integrations, managers
from shardpool._ops import diagnosis
from shardpool._ops.cli import main

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "operations.md").read_text()


def test_the_commands_print_what_is_shown(capsys):
    examples = re.findall(r"^\$ shardpool (.*?)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert examples
    for arguments, shown in examples:
        main(arguments.split())
        assert capsys.readouterr().out == shown


@pytest.mark.parametrize("record", [Config, Metrics])
def test_every_option_and_figure_is_explained(record):
    page = (DOCS / "reference.md").read_text()
    assert [field.name for field in fields(record) if f"`{field.name}`" not in page] == []


def test_every_code_is_listed():
    codes = re.findall(r'code="(.*?)"', inspect.getsource(diagnosis))
    assert codes
    assert [code for code in codes if f"`{code}`" not in PAGE] == []


def test_the_reference_lists_every_public_module():
    listed = re.findall(r"automodule:: (shardpool\..*)", (DOCS / "api.rst").read_text())
    assert set(listed) - {"shardpool.adapters", "shardpool.adapters.sql"} == {
        f"{package.__name__}.{module.name}"
        for package in (managers, integrations)
        for module in pkgutil.iter_modules(package.__path__)
        if not module.name.startswith("_")
    }
