"""What several integration tests need: the server's own view, many threads, and scripts."""

import os
import select
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.integration.servers import HOST, wait_until

APPS = Path(__file__).parent / "apps"


class Database:
    """One database of a `Postgres`, and what its server says about it."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def __enter__(self):
        self.admin(f"create database {self.name}")
        with psycopg.connect(self.url()) as conn:
            conn.execute("create table items (n int)")
        wait_until(lambda: not self.sessions(), "the session that made the table to end")
        return self

    def __exit__(self, *exc_info):
        self.admin(f"drop database {self.name} with (force)")

    def url(self, **options):
        return self.server.url(self.name, **options)

    def login(self):
        """Return what drivers that take no URL need."""
        server = self.server
        return {"host": HOST, "port": server.port, "user": server.user, "password": server.password}

    def environment(self):
        variables = {f"PG{name.upper()}": str(value) for name, value in self.login().items()}
        return variables | {"PGDATABASE": self.name, "DATABASE_URL": self.url()}

    def query(self, statement, *parameters):
        """Run a statement in a session of its own, and return the first column."""
        return _column(self.url(application_name="observer"), statement, parameters)

    def admin(self, statement, *parameters):
        """Like `query`, but from another database."""
        return _column(self.server.url(), statement, parameters)

    def items(self):
        return self.query("select n from items order by n")

    def sessions(self):
        return set(self.admin(f"select pid {_SESSIONS}", self.name))

    def terminate_sessions(self):
        self.admin(f"select pg_terminate_backend(pid) {_SESSIONS}", self.name)
        wait_until(lambda: not self.sessions(), "the sessions to end")

    @contextmanager
    def peak_sessions(self):
        """Sample pg_stat_activity, restarts or not, into the most seen for each application."""
        peaks, done = {}, threading.Event()
        statement = f"select application_name, count(*) {_SESSIONS} group by 1"

        def sample():
            while not done.wait(0.005):
                try:
                    with psycopg.connect(self.server.url(), autocommit=True) as conn:
                        while not done.wait(0.005):
                            for name, count in conn.execute(statement, [self.name]):
                                peaks[name] = max(peaks.get(name, 0), count)
                except psycopg.OperationalError:
                    pass

        with ThreadPoolExecutor(1) as executor:
            sampling = executor.submit(sample)
            try:
                yield peaks
            finally:
                done.set()
        sampling.result()


_SESSIONS = """from pg_stat_activity
    where datname = %s and backend_type = 'client backend' and application_name != 'observer'"""


def _column(url, statement, parameters):
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.execute(statement, parameters or None)
        return [row[0] for row in cursor] if cursor.description else None


class Traced:
    """Stands in front of a connection, as a tracing library's proxy does."""

    def __init__(self, conn):
        self._conn = conn

    def __getattr__(self, name):
        return getattr(self._conn, name)


def on_threads(count, work, meanwhile=lambda: None):
    """Run `work(0)` to `work(count - 1)` at once, each on a thread, and return their results."""
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as executor:
        futures = [executor.submit(run, index) for index in range(count)]
        meanwhile()
    return [future.result() for future in futures]


def wait_for_input(sock):
    assert select.select([sock], [], [], 10)[0], "nothing arrived"


def python(*arguments, env, cwd=APPS, status=0):
    """Run Python with warnings as errors, check its exit status, and return the process."""
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]  # On fork.
    done = subprocess.run(
        [sys.executable, *warnings, *arguments],
        env=os.environ | env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
