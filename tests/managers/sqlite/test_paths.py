"""A path opens the database that was meant, or is refused. It never makes another."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from shardpool.managers.sqlite import SQLite


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "a #%41?").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    create("app.db")


def create(name):
    with closing(sqlite3.connect(Path.cwd() / name)) as conn, conn:
        conn.execute("create table t as select ? as name", [name])


def opened(path, **options):
    """Return the name of the database that a dial finds, after a change of directory."""
    manager = SQLite(path, **options)
    os.chdir("..")
    with closing(manager.connect()) as conn:
        return conn.execute("select name from t").fetchone()[0]


@pytest.mark.parametrize(
    "path",
    [
        "app.db\r\n",
        " app.db",
        "\ufeffapp.db",
        '"app.db"',
        "'~/app.db' ",
        Path("app.db\n"),
        "missing/../app.db",
        "file:app.db",
        "file:./app%2Edb?mode=ro",
        "file:~/app.db",
        "file: app.db",
        "FILE:app.db",
        ' "file:app.db?mode=rw"\n',
    ],
)
def test_a_slip_is_repaired(path):
    assert opened(path) == "app.db"


@pytest.mark.parametrize(
    "name", ["app.db ", '"app.db"', "app.db?mode=ro", "sqlite:app.db", "FILE:app.db", ":MEMORY:"]
)
def test_a_file_that_exists_is_opened_under_its_odd_name(name):
    create(name)
    assert opened(name) == name


@pytest.mark.parametrize("name", ["app.db ", "app.db#2", "app%2Edb.2"])
def test_a_uri_finds_a_file_whose_name_was_not_escaped(name):
    create(name)
    if "#" in name:
        os.remove("app.db")
    assert opened(f"file:{name}") == name


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("sqlite:app.db", "not a URL"),
        ("sqlite:///app.db", "not a URL"),
        ("jdbc:sqlite:app.db", "not a URL"),
        ("app.db?mode=ro", "file:"),
        ("file:app.db&mode=ro", "file:"),
        (":memory:?cache=shared", "file:"),
        ('"app.db', "quote"),
        ("DATABASE=app.db", "NAME="),
        ('":memory:"', "empty one"),
        ("\ufeff:MEMORY:", "empty one"),
        ("''", "empty one"),
        ("file:%3Amemory%3A", "empty one"),
        ("file::memory:\n", "empty one"),
        ("file: :memory:", "empty one"),
        ("FILE:app?mode=memory", "empty one"),
        ("file:%00app.db", "empty one"),
    ],
)
def test_any_other_slip_is_refused(path, cause):
    with pytest.raises(ValueError, match=cause):
        SQLite(path)


def test_the_parent_of_a_link_is_that_of_its_target():
    os.makedirs("real/inner")
    os.symlink("real/inner", "link")
    create("real/app.db")
    assert opened("link/../app.db") == "real/app.db"


@pytest.mark.parametrize(("uri", "found"), [(False, "file:app.db"), (True, "app.db")])
def test_the_uri_option_chooses_between_two_readings(uri, found):
    create("file:app.db")
    assert opened("file:app.db", uri=uri) == found
