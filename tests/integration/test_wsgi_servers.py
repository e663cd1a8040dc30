"""A Flask application under real servers, through a restart of its database."""

import http.client
import itertools
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.integration.helpers import APPS, on_threads
from tests.integration.servers import HOST, free_port, listening, wait_until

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


@contextmanager
def serving(name, db, log, options=None, app="web:app"):
    port = free_port()
    arguments = (options or SERVERS[name][0]).format(host=HOST, port=port).split()
    if name == "uwsgi":
        command = [Path(sys.executable).with_name(name), *arguments, "-H", sys.prefix, "-w", app]
    else:
        command = [sys.executable, "-m", name, *arguments, app]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=APPS, env=os.environ | db.environment(), stdout=output, stderr=output
        )
    try:
        wait_until(lambda: process.poll() is not None or listening(port), name)
        assert process.returncode is None, log.read_text()
        yield port
    finally:
        process.terminate()
        try:
            # Granian leaves threads to end during the interpreter's exit, and 3.13t can then hang
            # on the lock of a `threading.local`. So its own word that it has finished must do.
            def has_stopped():
                return process.poll() is not None or "shutdown completed" in log.read_text()

            wait_until(has_stopped, f"{name} to stop")
        finally:
            process.kill()
            process.wait()


def request(port, method, path):
    with closing(http.client.HTTPConnection(HOST, port, timeout=30)) as client:
        client.request(method, path)
        response = client.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("name", SERVERS)
def test_the_cap_holds_no_session_is_shared_and_no_acknowledged_write_is_lost(db, tmp_path, name):
    db.query("create table writes (n int primary key, process int, session int, dialled_by int)")
    busy, restarted = threading.Barrier(33), threading.Event()

    def client(index):
        numbers, acknowledged = itertools.count(index, 32), []

        def write():
            status, _ = request(port, "POST", f"/write/{(n := next(numbers))}")
            if status == 200:
                acknowledged.append(n)
            return status

        before = [write() for _ in range(10)]
        busy.wait(30)
        while not restarted.is_set():
            assert write() in (200, 500)  # A request may fail while the database is down.
        settled.wait(30)
        assert before + [write() for _ in range(10)] == [200] * 20
        return acknowledged

    def restart():
        try:
            busy.wait(30)
            count = "select count(*) from writes"
            wait_until(lambda: db.query(count)[0] > 350, "writes to be in flight")
            db.server.restart()
        finally:
            restarted.set()

    settled = threading.Barrier(32)
    with db.peak_sessions() as peaks, serving(name, db, tmp_path / "log") as port:
        assert request(port, "GET", "/gil") == (200, b"off")
        acknowledged = on_threads(32, client, meanwhile=restart)

    assert max(peaks.values()) == 5
    assert len(db.query("select distinct process from writes")) == SERVERS[name][1]
    assert db.query("select n from writes where process != dialled_by") == []
    shared = "select session from writes group by 1 having count(distinct process) > 1"
    assert db.query(shared) == []
    assert set(itertools.chain(*acknowledged)) <= set(db.query("select n from writes"))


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
