"""Restarts, full servers, dropped flows and failovers, on every way to reach PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from shardpool import Pool
from shardpool._engine import advance_clock
from shardpool.managers.psycopg import Psycopg
from tests.support.clients import CLIENTS, AsyncpgClient, PsycopgClient, make_engine
from tests.support.servers import Postgres, free_port, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

each_client = pytest.mark.parametrize("client_class", CLIENTS)
INSERT = "insert into items values (1) returning n"


@pytest.fixture(scope="module")
def successor():
    with Postgres() as server:
        yield server


def failures(client, statement, times=10):
    failed = 0
    for _ in range(times):
        try:
            client.at_once(1, statement)
        except Exception:
            failed += 1
    return failed


def set_read_only(db, value):
    """For the sessions that are open too, as on a primary that has been fenced."""
    db.admin(f"alter system set default_transaction_read_only = {value}")
    db.admin("select pg_reload_conf()")
    wait_until(lambda: db.admin("show default_transaction_read_only") == [value], "the reload")


@pytest.fixture
def fence(db):
    yield lambda: set_read_only(db, "on")
    set_read_only(db, "off")


@each_client
def test_a_caller_waits_out_a_restart(client_class, db, monkeypatch):
    with closing(client_class(db.url(), timeout=30)) as client, ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(client.pool._runner.state.backend, "_retry_for", 30)
        thread.submit(client.at_once, 2).result()
        db.server.stop()
        try:
            waiting = thread.submit(client.at_once, 1, "select 1")
            wait_until(lambda: waiting.done() or client.pool.metrics().retries > 5, "retries")
        finally:
            db.server.start()
        assert waiting.result() == [1]
        assert client.pool.metrics().outages == 1


@each_client
def test_an_address_that_has_never_answered_is_an_error_at_once(client_class, db):
    with closing(client_class(db.url(port=free_port()), timeout=None)) as client:
        assert failures(client, "select 1", 1) == 1
        assert client.pool.metrics().connect_failures == 1


@pytest.fixture
def role(db):
    db.admin(f"create role {db.name} login password '{db.server.password}'")
    yield db.name
    db.admin(f"drop role {db.name}")


def url_of(db, role):
    return db.url().replace(f"{db.server.user}:", f"{role}:", 1)


@each_client
def test_a_password_that_has_changed_is_an_error_at_once(client_class, db, role):
    with closing(client_class(url_of(db, role), timeout=None)) as client:
        client.at_once(1)
        db.admin(f"alter role {role} password 'another'")
        db.terminate_sessions()
        with pytest.raises(client.login_error, match="password authentication failed"):
            client.at_once(1)
        assert client.pool.metrics().connect_failures == 1


@each_client
@pytest.mark.parametrize("limited", ["role", "database"])
def test_callers_share_what_a_full_server_admits(client_class, db, role, limited):
    db.admin(f"alter {limited} {db.name} connection limit 2")
    with closing(client_class(url_of(db, role), timeout=30)) as client:
        slow = "select 1 from pg_sleep(0.05)"
        assert on_threads(5, lambda _: failures(client, slow, 3)) == [0] * 5
        assert "backend-full" in [finding.code for finding in client.pool.diagnose()]


@pytest.mark.parametrize("user", ["superuser", "other"])
def test_the_servers_own_limit_is_known_too(db, role, user):
    manager, held = Psycopg(db.url() if user == "superuser" else url_of(db, role)), []
    try:
        with pytest.raises(psycopg.OperationalError) as refusal:
            held.extend(manager.connect() for _ in range(101))
    finally:
        for conn in held:
            conn.close()
    assert manager.retryable(refusal.value)
    assert manager.backend_full(refusal.value)
    wait_until(lambda: not db.sessions(), "the sessions to end")


@each_client
def test_an_acquire_outlives_a_nat_that_drops_the_idle_flows(client_class, db, proxy):
    with closing(client_class(db.url(port=proxy.port), timeout=2)) as client:
        client.at_once(6)
        proxy.forget(give_up_after=1.5)
        advance_clock(1)
        assert client.at_once(6, "select 1") == [1] * 6
        assert client.pool.metrics().recycle_failures == 1


@each_client
def test_a_failover_costs_one_request(client_class, db, proxy, successor, fence):
    with psycopg.connect(successor.url(), autocommit=True) as conn:
        conn.execute(f"create database {db.name}")
    with psycopg.connect(successor.url(db.name)) as conn:
        conn.execute("create table items (n int)")
    with closing(client_class(db.url(port=proxy.port))) as client:
        client.at_once(4, INSERT)
        proxy.target = successor.port
        fence()
        assert failures(client, INSERT) == 1
        assert client.at_once(4, INSERT) == [1] * 4
        assert [finding.code for finding in client.pool.diagnose()] == ["failover"]


@each_client
def test_a_pool_that_is_read_only_on_purpose_does_not_churn(client_class, db):
    db.admin(f"alter database {db.name} set default_transaction_read_only = on")
    with closing(client_class(db.url())) as client:
        assert failures(client, INSERT) == 10
        assert client.pool.metrics().created == 1


def test_a_borrowers_own_read_only_transaction_retires_nothing(db):
    with Pool(Psycopg(db.url())) as pool:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), pool.acquire() as conn:
            conn.execute(f"set transaction read only; {INSERT}")
        assert (pool.metrics().idle, pool.metrics().outdated) == (1, 0)


@pytest.mark.parametrize("autocommit", [False, True])
def test_an_error_that_the_borrower_catches_is_seen_too(db, fence, autocommit):
    with Pool(Psycopg(db.url(), autocommit=autocommit)) as pool:
        pool.acquire().release()
        fence()
        with pool.acquire() as conn, suppress(psycopg.errors.ReadOnlySqlTransaction):
            conn.execute(INSERT)
        wait_until(lambda: conn.closed, "the close")
        assert (pool.metrics().outdated, pool.metrics().reset_failures) == (1, 0)


def test_a_subclasss_reset_runs_whole_after_an_error(db):
    class Tidy(Psycopg):
        def reset(self, conn):
            super().reset(conn)
            resets.append(conn)

    resets = []
    with Pool(Tidy(db.url())) as pool, pool.acquire() as conn, suppress(psycopg.Error):
        conn.execute("select 1 / 0")
    assert len(resets) == 1


def test_a_migration_under_prepared_statements_costs_one_request(db):
    db.query(INSERT)
    with closing(PsycopgClient(db.url())) as client:
        for _ in range(7):  # psycopg prepares a statement after five runs
            client.at_once(3, "select * from items")
        db.query("alter table items add m int")
        assert failures(client, "select * from items") == 1
        assert client.at_once(3, "select * from items") == [1] * 3


class InTransactions(AsyncpgClient):
    """Outside one, asyncpg prepares the statement again by itself."""

    async def _value(self, conn, statement):
        async with conn.transaction():
            return await conn.fetchval(statement)


def test_the_same_with_asyncpg(db):
    db.query(INSERT)
    with closing(InTransactions(db.url())) as client:
        client.at_once(3, "select * from items")
        db.query("alter table items add m int")
        assert failures(client, "select * from items") == 1
        assert client.at_once(3, "select * from items") == [1] * 3


def test_a_connection_that_has_lost_a_prepared_statement_goes_alone(db):
    with closing(AsyncpgClient(db.url(), clean_session=False)) as client:
        client.at_once(2, "select 1")
        client.at_once(1, "deallocate all")
        assert failures(client, "select 1") == 1
        assert (client.pool.metrics().closed, client.pool.metrics().live) == (1, 1)


@pytest.mark.parametrize(
    ("parameters", "keywords", "variable", "expected"),
    [
        ({}, {}, "", "10"),
        ({"connect_timeout": 3}, {}, "", "3"),
        ({}, {"connect_timeout": 4}, "", "4"),
        ({}, {}, "6", "6"),
    ],
)
def test_dials_have_a_timeout(db, monkeypatch, parameters, keywords, variable, expected):
    def timeout_of(conn):
        return {each.keyword: each.val for each in conn.pgconn.info}[b"connect_timeout"].decode()

    if variable:
        monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    with Psycopg(db.url(**parameters), **keywords).connect() as conn, closing(conn):
        assert timeout_of(conn) == expected
    engine = make_engine(db.url(**parameters), connect_args=keywords)
    with engine.connect() as conn:
        assert timeout_of(conn.connection.dbapi_connection) == expected
    engine.dispose()
