"""The pool inside other machinery: an import, a subinterpreter, and gevent."""

import sys
import textwrap

import pytest

from tests.support.threads import run_script

APP = """
import importlib, threading
import shardpool

DATABASE = "mine"

def connect():
    {lookup}
    return DATABASE

class Blocking(shardpool.Manager):
    connect = staticmethod(connect)

class Awaiting(shardpool.AsyncManager):
    async def connect(self):
        return connect()

{use}
"""
LOOKUPS = {
    "from": "from app import DATABASE",
    "import_module": "DATABASE = importlib.import_module('app').DATABASE",
    "submodule": "from app.settings import DATABASE",
}
USES = {
    "acquire": "print(shardpool.Pool(Blocking()).acquire(5).take())",
    "warm": "(pool := shardpool.Pool(Blocking(), min_idle=1)).warm(); print(pool.acquire().take())",
    "run": "print(shardpool.run(shardpool.AsyncPool(Awaiting()).acquire(5)).take())",
}


def import_app(folder, lookup, use):
    (folder / "app").mkdir()
    (folder / "app" / "__init__.py").write_text(APP.format(lookup=lookup, use=use))
    (folder / "app" / "settings.py").write_text("from app import DATABASE")
    return run_script("import app", cwd=folder)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_dial_may_import_from_the_package_that_waits_for_it(tmp_path, lookup, use):
    assert import_app(tmp_path, LOOKUPS[lookup], USES[use]) == "mine"


def test_a_dial_during_an_import_keeps_its_deadline_and_other_threads_still_wait(tmp_path):
    lookup = "stranger.start(); threading.Event().wait()"
    use = """
        async def look():
            print(__import__("app").READY)

        stranger = threading.Thread(target=lambda: shardpool.run(look()), daemon=False)
        try:
            shardpool.Pool(Blocking()).acquire(0.3)
        except shardpool.PoolTimeout:
            READY = "timed out"
    """
    assert import_app(tmp_path, lookup, textwrap.dedent(use)) == "timed out"


IN_EACH_INTERPRETER = """
import threading, shardpool

class Plain(shardpool.Manager):
    connect = object

def use():
    with pool.acquire(10):
        pass

pool = shardpool.Pool(Plain(), max_total=1)
lease = pool.acquire()
(waiter := threading.Thread(target=use)).start()
lease.release()
waiter.join()
try:
    lease.conn
except shardpool.PoolError:
    print(shardpool.engine, pool.metrics().acquires, flush=True)
"""


@pytest.mark.parametrize("ending", ["pool.close()", "pass"])
def test_a_pool_works_in_each_subinterpreter_and_lets_it_end(ending):
    if sys.version_info < (3, 13):
        run = "import _testcapi; run = _testcapi.run_in_subinterp"
    else:
        run = """import _interpreters as module
def run(code):
    failure = module.exec(interpreter := module.create("legacy"), code)
    module.destroy(interpreter)
    return failure"""
    script = f"""{run}
import shardpool
for _ in range(2):
    assert not run({IN_EACH_INTERPRETER + ending!r})
print(shardpool.engine, 2)"""
    lines = run_script(script).splitlines()
    assert lines == lines[-1:] * 3
