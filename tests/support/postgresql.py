"""What PostgreSQL says about a database, and the kinds of state that its sessions keep."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from tests.support.servers import HOST, wait_until

CONFIGURE = "set app.tenant = 'a'; set work_mem = '7MB'; listen configured"
# What a borrower does, and a query that shows it.
ON_THE_SERVER = [
    ("set work_mem = '9MB'", "show work_mem"),
    ("set app.tenant = 'b'", "show app.tenant"),
    ("set client_encoding = latin1", "show client_encoding"),
    ("set default_transaction_read_only = on", "show transaction_read_only"),
    ("set role pg_read_all_data", "select current_user"),
    ("set role none", "select current_user"),
    ("set session authorization pg_read_all_data", "select session_user || current_user"),
    ("create temp table mine ()", "select to_regclass('mine')::text"),
    ("select pg_advisory_lock(1)", "select count(*) from pg_locks where locktype = 'advisory'"),
    ("declare c cursor with hold for select", "select count(*) from pg_cursors where name = 'c'"),
    ("prepare p as select", "select count(*) from pg_prepared_statements where from_sql"),
    ("listen mine", "select array(select pg_listening_channels())"),
    ("unlisten *", "select array(select pg_listening_channels())"),
]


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
