"""Behind a real PgBouncer, set up as the manual says."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from shardpool import AsyncPool, Budget, Pool
from shardpool._engine import advance_clock
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import Psycopg
from tests.support.clients import AsyncpgClient, PsycopgClient
from tests.support.servers import PgBouncer, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

each_mode = pytest.mark.parametrize("mode", ["session", "transaction"])


class Unprepared(PsycopgClient):
    def __init__(self, url, **options):
        self.pool = Pool(Psycopg(url, prepare_threshold=None), **options)
        self._lease = self.pool.acquire


class Uncached(AsyncpgClient):
    def __init__(self, url, **options):
        self.pool = AsyncPool(Asyncpg(url, statement_cache_size=0), **options)

    async def _value(self, conn, statement):
        async with conn.transaction():
            return await conn.fetchval(statement)


@each_mode
@pytest.mark.parametrize("client_class", [Unprepared, Uncached])
def test_work_is_done_within_both_limits(db, tmp_path, mode, client_class):
    def work(index):
        for n in range(index * 20, index * 20 + 20):
            assert client.at_once(1, f"insert into items values ({n}) returning n") == [n]

    budget = Budget(3 if mode == "session" else 6, path=tmp_path / "db")
    with (
        PgBouncer(db.server, mode, 3) as bouncer,
        db.peak_sessions() as peaks,
        closing(client_class(db.url(port=bouncer.port), budget=budget)) as client,
    ):
        on_threads(8, work)
    assert db.items() == list(range(160))
    assert max(peaks.values()) <= 3
    assert client.pool.metrics().connect_failures == 0


@each_mode
@pytest.mark.parametrize("client_class", [Unprepared, Uncached])
def test_its_restart_fails_no_caller(db, mode, client_class):
    with (
        PgBouncer(db.server, mode, 3) as bouncer,
        closing(client_class(db.url(port=bouncer.port), retry_for=30)) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(client.at_once, 3).result()
        bouncer.stop()
        waiting = thread.submit(client.at_once, 3, "select 1")
        wait_until(lambda: waiting.done() or client.pool.metrics().retries > 5, "retries")
        bouncer.start()
        assert waiting.result() == [1, 1, 1]


def test_its_limit_of_clients_is_a_full_backend(db):
    with (
        PgBouncer(db.server, "transaction", 3, max_client_conn=2) as bouncer,
        closing(Unprepared(db.url(port=bouncer.port))) as client,
    ):
        slow = "select 1 from pg_sleep(0.1)"
        assert on_threads(6, lambda _: client.at_once(1, slow)) == [[1]] * 6
        assert client.pool.metrics().refused_as_full


@pytest.mark.parametrize("client_class", [Unprepared, Uncached])
def test_a_ping_that_waits_in_its_queue_condemns_nothing(db, monkeypatch, client_class):
    monkeypatch.setattr("shardpool.adapters._liveness.LONGEST_PING", 0.05)
    monkeypatch.setattr("shardpool.adapters._liveness._HIGHEST_PID", 0)  # Its id is random.
    with (
        PgBouncer(db.server, "transaction", 1) as bouncer,
        closing(client_class(db.url(port=bouncer.port))) as client,
        psycopg.connect(db.url(port=bouncer.port)) as other,
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(client.at_once, 1).result()
        advance_clock(2)
        other.execute("select 1")  # It now has the server's only connection.
        waiting = thread.submit(client.at_once, 1, "select 1")
        other.execute("select pg_sleep(0.3)")
        other.commit()
        assert waiting.result() == [1]
        assert client.pool.metrics().closed == 0
