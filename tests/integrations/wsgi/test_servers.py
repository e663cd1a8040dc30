"""A Flask application under real servers, through a restart of its database."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import APPS
from tests.support.threads import on_threads
from tests.support.web_servers import check_writes_through_a_restart, request, web_server

pytestmark = pytest.mark.servers

# It loads the application and then forks in C, running none of Python's fork hooks.
UWSGI = "--master --die-on-term --need-app --disable-logging --http-socket {host}:{port}"
# The command, and how many processes serve. Without the GIL, granian's workers are threads.
SERVERS = {
    "gunicorn": ("--preload --workers 2 --threads 32 --no-control-socket --bind {host}:{port}", 2),
    "waitress": ("--threads 32 --listen {host}:{port}", 1),
    "granian": (
        "--interface wsgi --workers 2 --blocking-threads 16 --host {host} --port {port}",
        1,
    ),
    "uwsgi": (f"{UWSGI} --processes 2 --threads 16", 2),
}


def serving(name, db, log, options=None, app="web:app"):
    arguments = (options or SERVERS[name][0]).split()
    if name == "uwsgi":
        command = [Path(sys.executable).with_name(name), *arguments, "-H", sys.prefix, "-w", app]
    else:
        command = [sys.executable, "-m", name, *arguments, app]
    return web_server(command, APPS, db.environment(), log)


@pytest.mark.parametrize("name", SERVERS)
def test_the_cap_holds_no_session_is_shared_and_no_acknowledged_write_is_lost(db, tmp_path, name):
    db.query("create table writes (n int primary key, process int, session int, dialled_by int)")

    @contextmanager
    def without_the_gil():
        with serving(name, db, tmp_path / "log") as port:
            assert request(port, "GET", "/gil") == (200, b"off")
            yield port

    check_writes_through_a_restart(db, without_the_gil(), SERVERS[name][1])


@pytest.mark.parametrize("engine", ["native", "atomics"])
@pytest.mark.parametrize("threads", ["", "--threads 4", "--threads 4 --py-call-uwsgi-fork-hooks"])
def test_under_uwsgi_every_request_gets_its_own_reply(db, tmp_path, monkeypatch, threads, engine):
    def client(index):
        for tag in (f"{index}-{n}" for n in range(10)):
            status, reply = request(port, "GET", f"/echo/{tag}")
            assert (status, reply.decode()) == (200, f"{tag} on my own session")

    monkeypatch.setenv("SHARDPOOL_ENGINE", engine)
    with serving("uwsgi", db, tmp_path / "log", f"{UWSGI} --processes 3 {threads}") as port:
        on_threads(8, client)
