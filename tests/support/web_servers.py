"""Real WSGI and ASGI servers on loopback, and the load that both kinds are put through."""

import http.client
import itertools
import os
import subprocess
import threading
from contextlib import closing, contextmanager

from tests.support.servers import HOST, free_port, listening, wait_until
from tests.support.threads import on_threads


@contextmanager
def web_server(command, folder, variables, log):
    """Run a command that has `{host}` and `{port}` in it, and give the port."""
    port = free_port()
    command = [str(word).format(host=HOST, port=port) for word in command]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=output, stderr=output
        )
    try:
        wait_until(lambda: process.poll() is not None or listening(port), "the server")
        assert process.returncode is None, log.read_text()
        yield port
    finally:
        process.terminate()
        try:
            # Granian leaves threads to end during the interpreter's exit, and 3.13t can then hang
            # on the lock of a `threading.local`. So its own word that it has finished must do.
            def has_stopped():
                return process.poll() is not None or "shutdown completed" in log.read_text()

            wait_until(has_stopped, "the server to stop")
        finally:
            process.kill()
            process.wait()


def request(port, method, path):
    with closing(http.client.HTTPConnection(HOST, port, timeout=30)) as client:
        client.request(method, path)
        response = client.getresponse()
        return response.status, response.read()


def check_writes_through_a_restart(db, serving, processes):
    """32 clients post to `/write/N`, on 5 connections in each process."""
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
    with db.peak_sessions() as peaks, serving as port:
        acknowledged = on_threads(32, client, meanwhile=restart)

    assert max(peaks.values()) == 5
    assert len(db.query("select distinct process from writes")) == processes
    assert db.query("select n from writes where process != dialled_by") == []
    shared = "select session from writes group by 1 having count(distinct process) > 1"
    assert db.query(shared) == []
    assert set(itertools.chain(*acknowledged)) <= set(db.query("select n from writes"))
