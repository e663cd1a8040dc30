"""FastAPI and Starlette under real servers, with the ASGI middleware and with psycopg_pool."""

import http.client
import json
import sys
from contextlib import closing, contextmanager

import psycopg
import pytest
from websockets.sync.client import connect

from tests.support.pages import ROOT, promised_output, snippets
from tests.support.programs import APPS, python
from tests.support.servers import HOST, wait_until
from tests.support.threads import on_threads
from tests.support.web_servers import check_writes_through_a_restart, request, web_server

pytestmark = pytest.mark.py314t

SERVERS = {
    "uvicorn": "--no-access-log --host {host} --port {port}",
    "granian": "--interface asgi --workers 2 --host {host} --port {port}",  # a loop to each thread
    "gunicorn": "-k uvicorn.workers.UvicornWorker --preload --workers 2 --no-control-socket "
    "--bind {host}:{port}",
}
ours = pytest.mark.parametrize("pool", ["sync", "async"])
servers = pytest.mark.parametrize("server", ["uvicorn", "granian"])


@pytest.fixture
def serving(db, tmp_path):
    @contextmanager
    def serving(server, pool, app="api:app", timeout=30):
        variables = db.environment() | {"POOL": pool, "TIMEOUT": str(timeout)}
        command = [sys.executable, "-m", server, *SERVERS[server].split(), app]
        with web_server(command, APPS, variables, tmp_path / "log") as port:
            yield port

    db.query("create table writes (n int primary key, process int, session int, dialled_by int)")
    db.query("alter table items add unique (n) deferrable initially deferred")  # fails a commit
    return serving


def state(port):
    return json.loads(request(port, "GET", "/state")[1])


def post(port, path):
    return request(port, "POST", path)[0]


@contextmanager
def writes_held_up(db):
    with psycopg.connect(db.url(application_name="observer")) as blocker:
        blocker.execute("lock table writes")
        yield blocker


@servers
def test_100_requests_to_a_sync_endpoint_share_5_connections_and_wait_on_no_thread(
    db, serving, server
):
    def let_go():
        wait_until(lambda: state(port)["waiting"] == 95, "the requests to queue")
        threads.append(state(port)["threads"])
        blocker.rollback()

    threads = []
    with serving(server, "sync") as port, writes_held_up(db) as blocker:
        statuses = on_threads(100, lambda n: post(port, f"/write/{n}"), meanwhile=let_go)
    assert statuses == [200] * 100
    assert db.query("select count(*) from writes") == [100]
    assert db.query("select count(distinct session) from writes") == [5]
    assert threads[0] < 30


def test_with_psycopg_pool_the_same_requests_fill_the_threads_and_time_out(db, serving):
    def let_go():
        wait_until(lambda: state(port)["waiting"] >= 40 or len(statuses) >= 10, "a full queue")
        blocker.rollback()

    statuses = []
    with serving("uvicorn", "psycopg_pool", timeout=2) as port, writes_held_up(db) as blocker:
        on_threads(100, lambda n: statuses.append(post(port, f"/write/{n}")), meanwhile=let_go)
    assert statuses.count(500) >= 10


def test_with_psycopg_pool_a_failed_commit_is_reported_as_success(db, serving):
    with serving("uvicorn", "psycopg_pool") as port:
        assert post(port, "/item/1") == 200
        wait_until(db.items, "the commit")
        assert post(port, "/item/1") == 200
    assert db.items() == [1]


@servers
@ours
def test_each_way_that_a_request_ends(db, serving, server, pool):
    with serving(server, pool) as port:
        assert (post(port, "/item/1"), db.items()) == (200, [1])
        assert post(port, "/item/1") == 500  # The commit fails.
        assert post(port, "/item/2?then=refuse") == 409
        assert post(port, "/item/3?then=raise") == 500
        assert post(port, "/item/4?then=background") == 200
        assert request(port, "GET", "/stream/6") == (200, b"first\n")
        with closing(http.client.HTTPConnection(HOST, port, timeout=30)) as client:
            client.request("GET", "/stream/7?endless=1")
            with client.getresponse() as response:
                assert response.readline() == b"first\n"
        with connect(f"ws://{HOST}:{port}/socket", proxy=None) as websocket:
            assert "pool.acquire()" in websocket.recv(30)
        wait_until(lambda: not state(port)["leased"], "every connection to come back")
        assert state(port)["began"]
        assert not state(port)["gil"]
    assert db.items() == [1, 4, 5, 6]


@servers
@ours
def test_starlette_wrapped_from_outside(db, serving, server, pool):
    with serving(server, pool, "api:plain") as port:
        assert [post(port, "/item"), post(port, "/item")] == [200, 500]
    assert db.items() == [1]


@ours
def test_exhaustion_gives_a_503(db, serving, pool):
    def let_go():
        wait_until(lambda: len(statuses) == 3, "the surplus requests to be refused")
        blocker.rollback()

    statuses = []
    with serving("uvicorn", pool, timeout=2) as port, writes_held_up(db) as blocker:
        on_threads(8, lambda n: statuses.append(post(port, f"/write/{n}")), meanwhile=let_go)
    assert statuses == [503] * 3 + [200] * 5


@ours
@pytest.mark.parametrize(("server", "processes"), [("granian", 1), ("gunicorn", 2)])
def test_through_a_fork_and_a_restart_the_cap_holds_and_no_write_is_lost(
    db, serving, pool, server, processes
):
    check_writes_through_a_restart(db, serving(server, pool), processes)


def test_after_a_restart_psycopg_pool_fails_requests_and_ours_does_not(db, serving):
    def after_a_restart(pool, first):
        with serving("uvicorn", pool) as port:
            assert post(port, f"/write/{first}") == 200
            wait_until(lambda: first in db.query("select n from writes"), "the commit")
            db.server.restart()
            return post(port, f"/write/{first + 1}")

    assert [after_a_restart("psycopg_pool", 0), after_a_restart("sync", 10)] == [500, 200]


@pytest.mark.parametrize("snippet", snippets(ROOT / "docs" / "fastapi.md"), ids=lambda _: "")
def test_the_manuals_examples(db, snippet):
    printed = python("-c", snippet, env=db.environment()).stdout
    assert printed.splitlines() == promised_output(snippet) != []
