"""Django under gunicorn, reloaded while its login has fewer sessions than the workers want."""

import itertools
import os
import re
import signal
import threading
from collections import Counter

import pytest

from tests.integrations.wsgi.test_servers import request, serving
from tests.support.servers import wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

GUNICORN = "--workers 4 --threads 8 --no-control-socket --bind {host}:{port} --pid "


@pytest.fixture
def login(db):
    db.admin(f"create role {db.name} login password '{db.server.password}' connection limit 17")


@pytest.mark.parametrize("budgeted", [False, True])
def test_no_request_fails(db, login, tmp_path, monkeypatch, budgeted):
    def client(_):
        statuses = set()
        for _ in itertools.takewhile(lambda _: not done.is_set(), range(2000)):
            status, worker = request(port, "GET", "/")
            statuses.add(status)
            workers.add(worker)
        return statuses

    def reload():
        try:
            wait_until(lambda: len(workers) >= 4 and len(db.sessions()) >= 15, "full load", 40)
            os.kill(int(pid_file.read_text()), signal.SIGHUP)
            wait_until(lambda: len(workers) >= 8, "every new worker to serve", 40)
        finally:
            done.set()

    if budgeted:
        monkeypatch.setenv("BUDGET", str(tmp_path / "budget"))
    done, workers, pid_file, log = threading.Event(), set(), tmp_path / "pid", tmp_path / "log"
    with serving("gunicorn", db, log, f"{GUNICORN}{pid_file}", "limited:application") as port:
        assert on_threads(40, client, meanwhile=reload) == [{200}] * 40
    refusal = f'too many connections for role "{db.name}"'
    assert (refusal in (db.server.directory / "log").read_text()) is not budgeted


@pytest.mark.parametrize("preload", ["", "--preload"])
def test_one_scrape_gives_the_figures_of_all_the_workers(db, login, tmp_path, preload):
    def acquires():
        text = request(port, "GET", "/metrics")[1].decode()
        found = re.findall(r'^shardpool_acquires_total\{pid="(\d+)".* (\S+)$', text, re.MULTILINE)
        return {pid.encode(): float(count) for pid, count in found if float(count)}

    options, served = f"{preload} {GUNICORN}{tmp_path / 'pid'}", Counter()
    with serving("gunicorn", db, tmp_path / "log", options, "limited:application") as port:
        while len(served) < 4 and served.total() < 2000:
            served.update(on_threads(12, lambda _: request(port, "GET", "/")[1]))
        scraped = acquires()
    assert (len(served), scraped.keys()) == (4, served.keys())
    # A request may borrow once more, to see that the server is up.
    assert all(count <= scraped[pid] <= 2 * count for pid, count in served.items())
