"""What MySQL or MariaDB says about a database, and the statements that the MySQL tests share."""

from contextlib import contextmanager, suppress

import pymysql

from tests.support.servers import HOST, wait_until

ID = "select connection_id()"


class MySQLDatabase:
    """One database of a `MySQL` or a `MariaDB`."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def __enter__(self):
        self.admin(f"create database {self.name}")
        self.admin(f"create table {self.name}.items (n int primary key)")
        return self

    def __exit__(self, *exc_info):
        self.kill_sessions()
        self.admin(f"drop database {self.name}")

    def url(self, **options):
        return self.server.url(self.name, **options)

    def login(self):
        """Return the keywords of `pymysql.connect`."""
        server = self.server
        account = {"user": server.user, "password": server.password, "database": self.name}
        return {"host": HOST, "port": server.port, "ssl_disabled": True, **account}

    def admin(self, statement):
        """Run a statement in a session of its own, outside the database. Gives the first column."""
        with pymysql.connect(**self.login() | {"database": None}, autocommit=True) as conn:
            return column(conn, statement)

    def items(self):
        return self.admin(f"select n from {self.name}.items order by n")

    def sessions(self):
        listed = f"select id from information_schema.processlist where db = '{self.name}'"
        return set(self.admin(listed))

    def kill_sessions(self):
        for session in self.sessions():
            with suppress(pymysql.OperationalError):  # It has ended by itself.
                self.admin(f"kill {session}")
        self.wait_for_no_sessions()

    def wait_for_no_sessions(self):
        wait_until(lambda: not self.sessions(), "the sessions to end")

    @contextmanager
    def account(self, password="secret", limits="", privileges="all"):
        """Gives the login of a user who has this database and no other privilege."""
        user = f"{self.name}_user"
        self.admin(f"create user {user} identified by '{password}' {limits}")
        self.admin(f"grant {privileges} on {self.name}.* to {user}")
        try:
            yield self.login() | {"user": user, "password": password}
        finally:
            self.admin(f"drop user {user}")

    @contextmanager
    def server_setting(self, name, value):
        self.admin(f"set global {name} = {value}")
        try:
            yield
        finally:
            self.admin(f"set global {name} = default")


def column(conn, statement):
    """Run a statement on anything that has `cursor()`, and return the first column."""
    cursor = conn.cursor()
    try:
        cursor.execute(statement)
        return [row[0] for row in cursor.fetchall()]
    finally:
        cursor.close()


def value(conn, statement=ID):
    return column(conn, statement)[0]


def ask(pool, *statement):
    with pool.acquire() as conn:
        return value(conn, *statement)


def run(conn, *statements):
    for statement in statements:
        column(conn, statement)
