"""Django under gunicorn, reloaded while its login has fewer sessions than the workers want."""

import itertools
import os
import signal
import threading

from tests.integration.helpers import on_threads
from tests.integration.servers import wait_until
from tests.integration.test_wsgi_servers import request, serving

GUNICORN = "--workers 4 --threads 8 --no-control-socket --bind {host}:{port} --pid "


def test_no_request_fails(db, tmp_path):
    def client(_):
        statuses = set()
        for _ in itertools.takewhile(lambda _: not done.is_set(), range(2000)):
            status, worker = request(port, "GET", "/")
            statuses.add(status)
            workers.add(worker)
        return statuses

    def reload():
        try:
            wait_until(lambda: len(workers) >= 4 and len(db.sessions()) >= 16, "full load", 40)
            os.kill(int(pid_file.read_text()), signal.SIGHUP)
            wait_until(lambda: len(workers) >= 8, "every new worker to serve", 40)
        finally:
            done.set()

    db.admin(f"create role {db.name} login password '{db.server.password}' connection limit 17")
    done, workers, pid_file, log = threading.Event(), set(), tmp_path / "pid", tmp_path / "log"
    with serving("gunicorn", db, log, f"{GUNICORN}{pid_file}", "limited:application") as port:
        assert on_threads(40, client, meanwhile=reload) == [{200}] * 40
    assert "the backend is full" in log.read_text()
