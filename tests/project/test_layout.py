"""Imports point down the table in docs/architecture.md, and adapters use nothing private."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.pages import ROOT
from tests.support.threads import run_script

PACKAGE = ROOT / "src" / "shardpool"
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## The source")[2]
ROWS = re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)
DEPTHS = {name: depth for depth, row in enumerate(ROWS) for name in re.findall(r"`(\w+)", row)}
ADAPTERS = ("managers", "integrations")
MODULES = [
    path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or "__" not in path.name
]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    """The names that a module takes from the package, each as its parts below `shardpool`."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        names = [each.name for each in getattr(node, "names", ()) if isinstance(each, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{name}" for name in names]
        yield from (name.split(".")[1:] for name in names if name.startswith("shardpool."))


def test_the_table_lists_every_part():
    assert {layer_of(path) for path in MODULES} == set(DEPTHS)


@pytest.mark.parametrize("layer", DEPTHS)
def test_imports_point_down(layer):
    upward = [
        (path.name, name)
        for path in MODULES
        if layer_of(path) == layer
        for name in imports(path)
        if DEPTHS.get(name[0], DEPTHS["adapters"] - 1) < DEPTHS[layer]
    ]
    assert upward == []


@pytest.mark.parametrize("layer", ADAPTERS)
def test_adapters_import_nothing_private_but_their_own_modules(layer):
    foreign = [
        name
        for path in MODULES
        if layer_of(path) == layer
        for name in imports(path)
        if name[0] != layer
    ]
    assert foreign
    assert [name for name in foreign if any(part.startswith("_") for part in name)] == []


def test_no_imports_run_in_a_circle():
    """Those made only for type checkers, or inside a function, count too."""
    files = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in MODULES
    }

    def module_of(name):
        prefixes = (".".join(name[:length]) for length in range(len(name), 0, -1))
        return next((prefix for prefix in prefixes if prefix in files), None)

    graph = {
        module: set(map(module_of, imports(path))) - {module} for module, path in files.items()
    }
    assert sum(map(len, graph.values())) > len(graph)
    TopologicalSorter(graph).prepare()  # raises, naming a circle


def test_no_class_name_is_defined_twice_in_the_core():
    names = Counter(
        node.name
        for path in MODULES
        if layer_of(path).startswith("_")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


TRACED_MISSES = """
import logging, threading, shardpool

class Flaky(shardpool.Manager):
    def connect(self):
        if refusals:
            raise refusals.pop()
        return object()

    def retryable(self, error):
        return True

def note(frame, event, _):
    if event == "call":
        modules.add(frame.f_globals.get("__name__", ""))

def files_of_a_miss(*errors):
    refusals.extend(errors)
    modules.clear()
    leases.append(pool.acquire())
    ours = [name for name in modules.copy() if name.startswith("shardpool.")]
    return sum("_engine" not in name for name in ours)

def count():  # the least of several, as the threads that the first call starts may be running still
    print(min(files_of_a_miss() for _ in range(8)))
    print(min(files_of_a_miss(ConnectionError()) for _ in range(3)))
    for lease in leases:
        lease.release()

logging.disable()
pool, modules, refusals, leases = shardpool.Pool(Flaky()), set(), [], []
threading.setprofile(note)
threading.Thread(target=count).start()
"""


def test_the_way_of_a_miss_and_of_a_retry_is_short():
    miss, retry = map(int, run_script(TRACED_MISSES).split())
    assert 10 < miss <= 20
    assert miss < retry <= 25
