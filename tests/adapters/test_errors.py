"""What the kit makes of drivers' errors. The integration tests meet the real ones."""

import errno
import gettext
import io
import itertools
import socket
import sqlite3
import ssl
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardpool import Pool, adapters
from shardpool.managers.dbapi import DBAPI
from shardpool.managers.sqlite import SQLite


class DatabaseError(Exception):
    pass


class OperationalError(DatabaseError):
    pass


def coded(sqlstate, text=""):
    return type("Error", (Exception,), {"sqlstate": sqlstate})(text)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionRefusedError(),
        TimeoutError(),
        socket.gaierror(),
        FileNotFoundError(errno.ENOENT, "no socket"),
        OSError(errno.EHOSTUNREACH, "no route"),
        OSError("Multiple exceptions: [Errno 111] Connect call failed"),
        ssl.SSLEOFError(),
        ssl.SSLError("record layer failure"),
        coded("XX000", "Couldn't connect to compute node"),
        coded("08P01", "server login has been failing, try again later"),
        coded("57014", "canceling authentication due to timeout"),
        OperationalError(9001, "Max connect timeout reached while reaching hostgroup 1"),
        OperationalError("SSL SYSCALL error: EOF detected\nFATAL:  no pg_hba.conf entry for host"),
        coded("57P03", "the database system is starting up"),
        Exception({"C": "53300"}),
        OperationalError('connection to server at "passwords.internal" failed: Connection refused'),
        OperationalError(2003, "Can't connect to MySQL server"),
    ],
    ids=repr,
)
def test_what_may_pass(error):
    assert adapters.retryable(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        PermissionError(errno.EACCES, "denied"),
        ssl.SSLCertVerificationError(),
        coded("28P01"),
        coded("3D000"),
        coded("XX000", "Tenant or user not found"),
        OperationalError("FATAL:  no pg_hba.conf entry for host"),
        coded("08P01", "SASL authentication failed"),
        OperationalError('FATAL:  password authentication failed for user "app"'),
        OperationalError('FATAL:  database "shop" does not exist'),
        OperationalError("SSL error: certificate verify failed"),
        OperationalError(1045, "Access denied for user 'app'"),
        sqlite3.OperationalError("unable to open database file"),
    ],
    ids=repr,
)
def test_what_will_not(error):
    assert not adapters.retryable(error)


FULL = [
    "sorry, too many clients already",
    'too many connections for role "%s"',
    'too many connections for database "%s"',
    "remaining connection slots are reserved for non-replication superuser connections",
]
REFUSED = [
    'password authentication failed for user "%s"',
    'Peer authentication failed for user "%s"',
    'role "%s" does not exist',
    'database "%s" does not exist',
    'role "%s" is not permitted to log in',
    'permission denied for database "%s"',
    'unrecognized configuration parameter "%s"',
    'invalid value for parameter "%s": "%s"',
]
AWAY = [
    f"the database system is {state}"
    for state in ("starting up", "shutting down", "in recovery mode", "not accepting connections")
]


def test_postgresql_is_understood_in_each_language_that_is_installed():
    manager, languages = DBAPI(list), [gettext.NullTranslations()]
    for path in Path("/usr/share/locale").glob("*/LC_MESSAGES/postgres-*.mo"):
        languages.append(gettext.GNUTranslations(io.BytesIO(path.read_bytes())))
    for language, message in itertools.product(languages, FULL + REFUSED + AWAY):
        error = OperationalError(language.gettext(message).replace("%s", "app"))
        assert manager.retryable(error) == (message not in REFUSED), error
        assert manager.backend_full(error) == (message in FULL), error


@pytest.mark.parametrize(
    "error",
    [
        coded("08P01", "client connections exceeded (max_db_client_connections)"),
        coded("XX000", "Max client connections reached"),
        coded("XX000", "MaxClientsInSessionMode: max clients reached"),
        OperationalError(1040, "Zu viele Verbindungen"),
        Exception({"C": "53300"}),
    ],
    ids=repr,
)
def test_what_is_full(error):
    assert adapters.retryable(error)
    assert DBAPI(list).backend_full(error)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (OperationalError(1290, "The MySQL server is running with the --read-only option"), "all"),
        (OperationalError(1290, "The MySQL server is running with --secure-file-priv"), None),
        (OperationalError(1615, "Prepared statement needs to be re-prepared"), "all"),
        (OperationalError("cache lookup failed for type 16391"), "all"),
        (OperationalError({"C": "0A000", "M": "cached plan must not change result type"}), "all"),
        (OperationalError({"C": "0A000", "M": "anders", "R": "RevalidateCachedQuery"}), "all"),
        (OperationalError({"C": "0A000", "M": "anders", "R": "transformSelect"}), None),
        (OperationalError({"C": "26000", "M": "Anweisung »_pg3_0« fehlt"}), "connection"),
        (OperationalError("ERROR:  cannot execute UPDATE in a read-only transaction"), "all"),
        (OperationalError('prepared statement "_pg3_0" does not exist'), "connection"),
        (OperationalError('prepared statement "mine" does not exist'), None),
        (OperationalError('invalid input: "cached plan must not change result type"'), None),
        (PermissionError("Authentication required"), None),
        (ValueError("cached plan must not change result type"), None),
    ],
    ids=repr,
)
def test_what_is_out_of_date(error, verdict):
    wrapped = RuntimeError("a framework's own")
    wrapped.__cause__ = error
    assert adapters.OutdatedErrors()(object(), wrapped) == verdict


def test_a_pool_that_was_always_read_only_is_renewed_now_and_then(monkeypatch):
    standby = SimpleNamespace(info=SimpleNamespace(parameter_status=lambda name: "on"))
    outdated, error = adapters.OutdatedErrors(), coded("25006")
    outdated.opened(standby)
    assert [outdated(standby, error) for _ in range(3)] == [None] * 3
    monkeypatch.setattr("shardpool.adapters._outdated.RARELY", 0)
    assert outdated(standby, error) == "all"


def test_a_sqlite_file_that_was_replaced_costs_one_request(tmp_path):
    def write():
        with pool.acquire() as conn:
            conn.execute("insert into items values (1)")

    for name in "live.db", "new.db":
        conn = sqlite3.connect(tmp_path / name)
        conn.execute("create table items (n)")
        conn.close()
    with Pool(SQLite(tmp_path / "live.db", wal=False)) as pool:
        write()
        (tmp_path / "new.db").replace(tmp_path / "live.db")
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            write()
        write()
