"""PostgreSQL, and its pools as their manuals advise for bad days. A request inserts a row."""

from contextlib import ExitStack, contextmanager
from functools import partial

import psycopg
import psycopg_pool
import sqlalchemy

from shardpool import Pool
from shardpool.integrations.psycopg_pool import ConnectionPool as StandIn
from shardpool.managers.psycopg import Psycopg
from tests.support.proxy import Proxy
from tests.support.servers import Postgres

from .load import CAP, CONNECT_TIMEOUT, TIMEOUT

INSERT = "insert into writes select 1"
SLOW_INSERT = f"{INSERT} from pg_sleep(0.08)"


class Stage(ExitStack):
    def __enter__(self):
        self.server, self.successor = (self.enter_context(Postgres()) for _ in range(2))
        for server in self.server, self.successor:
            login = f"create role app login password '{server.password}'"
            _run(server, login, "create table writes (n int)", "grant all on writes to app")
        self.relay = self.enter_context(Proxy(self.server.port))
        url = self.server.url(port=self.relay.port, connect_timeout=CONNECT_TIMEOUT)
        self.url = url.replace(f"{self.server.user}:", "app:", 1)
        self.statement = INSERT
        return self

    @contextmanager
    def admitting(self, sessions):
        self.statement = SLOW_INSERT
        end_all = "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'"
        _run(self.server, f"alter role app connection limit {sessions}", end_all)
        yield
        _run(self.server, "alter role app connection limit -1")
        self.statement = INSERT

    def demote(self):
        setting = "alter system set default_transaction_read_only = on"
        _run(self.server, setting, "select pg_reload_conf()")


def _run(server, *statements):
    with psycopg.connect(server.url(), autocommit=True) as conn:
        for statement in statements:
            conn.execute(statement)


def _client(stage, borrow, method="execute"):
    def serve(got_connection):
        with borrow() as conn:
            got_connection()
            getattr(conn, method)(stage.statement)

    return borrow, serve


@contextmanager
def ours(stage, **options):
    with Pool(Psycopg(stage.url), max_total=CAP, acquire_timeout=TIMEOUT, **options) as pool:
        yield _client(stage, pool.acquire)


@contextmanager
def psycopgs(stage, pool_class=psycopg_pool.ConnectionPool):
    check = pool_class.check_connection
    with pool_class(stage.url, min_size=CAP, timeout=TIMEOUT, check=check) as pool:
        yield _client(stage, pool.connection)


@contextmanager
def sqlalchemys(stage):
    engine = sqlalchemy.create_engine(
        stage.url.replace("postgresql", "postgresql+psycopg", 1),
        pool_size=CAP,
        max_overflow=0,
        pool_timeout=TIMEOUT,
        pool_pre_ping=True,
    )

    @sqlalchemy.event.listens_for(engine, "handle_error")
    def treat_read_only_as_lost(context):
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True

    try:
        yield _client(stage, engine.begin, "exec_driver_sql")
    finally:
        engine.dispose()


POOLS = {
    "shardpool": ours,
    "the stand-in": partial(psycopgs, pool_class=StandIn),
    "psycopg_pool": psycopgs,
    "QueuePool": sqlalchemys,
}
PATIENT = partial(ours, retry_for=None)
