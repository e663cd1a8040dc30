"""The pool, the borrower and the proxies on psycopg."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.errors import ObjectNotInPrerequisiteState
from psycopg.pq import PGconn

from shardpool import Lease, PoolClosed, PoolError, TooManyWaiters
from shardpool.adapters.sql import CHANGES_SESSION, RECALLS
from shardpool.integrations import psycopg_pool
from shardpool.integrations.django._borrower import Borrower
from shardpool.integrations.django._options import pool_options
from shardpool.integrations.django._pool import DatabasePool, DialsThroughDjango, shared_pool
from shardpool.integrations.django._proxies import ConnectionProxy, CursorProxy
from shardpool.integrations.psycopg_pool._managers import StandInManager
from shardpool.managers.psycopg import session_of

_DEFAULTS = {"max_lifetime": 1800, "num_workers": None, "retry_for": None}
_REFUSALS = {PoolClosed: psycopg_pool.PoolClosed, TooManyWaiters: psycopg_pool.TooManyRequests}
_SHARED_INFO = "dbname", "user", "host", "port", "dsn", "server_version", "vendor"
_SCALAR_NAMES = """bool bpchar bytea "char" date float4 float8 inet int2 int4 int8 interval json
    jsonb name numeric oid text time timestamp timestamptz uuid varchar"""
_SCALAR_TYPES = [psycopg.adapters.types[name] for name in _SCALAR_NAMES.split()]
_SCALARS = {kind.oid for kind in _SCALAR_TYPES}
_ELEMENTS = {kind.array_oid: kind.oid for kind in _SCALAR_TYPES}
_NO_SESSION = PGconn.connect_start(b"none")  # libpq refuses that text before it dials.


class _Manager(DialsThroughDjango, StandInManager):
    # What its connections have in common. Each dial replaces these whole.
    info: dict[str, Any]
    adapters: AdaptersMap
    cursor_class: type

    def connect(self) -> Any:
        conn = super().connect()
        self.info = {name: getattr(conn.info, name) for name in _SHARED_INFO}
        self.adapters, self.cursor_class = AdaptersMap(conn.adapters), conn.cursor_factory
        return conn


class _StandIn(psycopg_pool.ConnectionPool[Any]):
    """Starts out open and empty, and keeps `min_size` connections only once asked to `wait`."""

    _manager_type = _Manager
    _pool_type = staticmethod(shared_pool)  # type: ignore[assignment]
    _waits_for_a_late_server = False
    alias: str  # by which an exporter finds the pool that follows `close_pool()`

    def __init__(self, **options: Any) -> None:
        super().__init__(open=False, **options)
        self._opened = True

    def putconn(self, conn: Any) -> None:
        if type(conn) is _Connection:
            conn.close()
        else:
            super().putconn(conn)


class PostgreSQLPool(DatabasePool):
    waits_for_a_late_server = True
    session = staticmethod(session_of)

    def __init__(self, wrapper: Any) -> None:
        options = _DEFAULTS | pool_options(
            wrapper.alias,
            wrapper.settings_dict,
            more_numbers=["reconnect_timeout"],
            more_hooks=["reconnect_failed", "connection_class"],
        )
        super().__init__(wrapper, options)
        self._wrapper = self.new_wrapper()
        self.public = _StandIn(
            kwargs=lambda: self.manager.params() | {"autocommit": True},
            configure=self._configure,
            check=self.check,
            **options,
        )
        self.public.alias = wrapper.alias
        self.pool, self.manager = self.public.shardpool, self.public._manager
        self.manager.new_wrapper = self.new_wrapper
        self.connection_class = self.public.connection_class

    @property
    def timeout(self) -> float | None:
        return self.public.timeout  # type: ignore[no-any-return]

    def refusal(self, error: PoolError) -> Exception:
        self.public._stats().add("requests_errors")
        return _REFUSALS.get(type(error), psycopg_pool.PoolTimeout)(str(error))

    def _configure(self, conn: Any) -> None:
        self._wrapper._configure_connection(conn)
        conn.isolation_level = self._wrapper._chosen_isolation_level()


class _Info:
    """Django and tracers read the server's address and version, which need no connection."""

    def __init__(self, borrower: Borrower) -> None:
        self._borrower = borrower

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED_INFO:
            return self._borrower.pool.manager.info[name]
        return getattr(self._borrower.expose().info, name)


class _Connection(ConnectionProxy):
    __slots__ = ()

    @property
    def autocommit(self) -> bool:
        return self._borrower.autocommit  # type: ignore[no-any-return]

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self._borrower.set_autocommit(bool(value))

    def set_autocommit(self, value: bool) -> None:
        self.autocommit = value

    def cancel(self) -> None:
        self._borrower.interrupt("cancel")

    def cancel_safe(self, **options: Any) -> None:
        self._borrower.interrupt("cancel_safe", **options)

    @property
    def closed(self) -> bool:
        conn = self._borrower.conn
        return bool(self._borrower.closed if conn is None else conn.closed)

    @property
    def info(self) -> _Info:
        return _Info(self._borrower)

    @property
    def adapters(self) -> Any:
        """PostGIS and `django.contrib.postgres` register types for every request."""
        borrower = self._borrower
        if "_adapters" not in borrower.settings:
            usual = (borrower.conn or borrower.pool.manager).adapters
            borrower.assign("_adapters", AdaptersMap(usual))
        return borrower.settings["_adapters"]

    @property
    def cursor_factory(self) -> Any:
        """Backends that measure queries replace it for every request."""
        borrower = self._borrower
        return borrower.settings.get("cursor_factory", borrower.pool.manager.cursor_class)

    @cursor_factory.setter
    def cursor_factory(self, factory: Any) -> None:
        self._borrower.assign("cursor_factory", factory)


class _Cursor(CursorProxy):
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        cursor = self._cursor
        return self._borrower.pool.manager.cursor_class if cursor is None else type(cursor)

    @property
    def adapters(self) -> Any:
        return self._assigned.setdefault("_adapters", self._latest().adapters)

    @contextmanager
    def copy(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._borrower.keeping(), self._call("copy", *args, **kwargs) as copy:
            yield copy

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._borrower.keeping():
            yield from self._call("stream", *args, **kwargs)

    def _send(self, conn: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fields = self.__dict__
        if self._cursor is not None:  # Those of an earlier statement must not outlast this one.
            fields.pop("fetchone", None)
            fields.pop("fetchmany", None)
        result = super()._send(conn, method, args, kwargs)
        cursor = self._cursor
        if (rows := cursor.pgresult) is not None and method not in ("copy", "stream"):
            if cursor._results[1:] or not _SCALARS.issuperset(map(rows.ftype, range(rows.nfields))):
                _make_loaders(cursor)
            # All of its rows are here, so a fetch can go straight to it, and needs no session.
            fields["fetchone"], fields["fetchmany"] = cursor.fetchone, cursor.fetchmany
            cursor._pgconn = fields["_conn"] = _NO_SESSION
        return result


class _ServerCursor(CursorProxy):
    """Its rows stay on the server, so it keeps its connection until it is closed."""

    _keeping: ExitStack | None = None

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        if self._keeping is None:
            keeping = ExitStack()
            keeping.enter_context(self._borrower.keeping())
            vars(self)["_keeping"] = keeping
        return super().execute(*args, **kwargs)

    def close(self) -> None:
        with self._keeping or ExitStack():
            super().close()


class PostgreSQLBorrower(Borrower):
    proxy_type, cursor_types = _Connection, (_Cursor, _ServerCursor)

    def open(self, *, statement_follows: bool) -> None:
        self.pool.public._stats().add("requests_num")
        super().open(statement_follows=statement_follows)

    def _note_failure(self, lease: Lease[Any], error: BaseException) -> None:
        asked = not self._pinned and session_of(self.conn).effects & RECALLS
        if asked and isinstance(error, ObjectNotInPrerequisiteState):
            advice = "Use RETURNING, or put this and the insert in one atomic() block"
            error.args = (f"{error}\nEach statement may have another session. {advice}",)
        super()._note_failure(lease, error)

    def _apply_autocommit(self, conn: Any, value: bool) -> None:
        conn.autocommit = value

    def _is_busy(self, conn: Any) -> bool:
        effects = session_of(conn).effects
        return bool(effects and (effects & CHANGES_SESSION or conn.info.transaction_status))


def _make_loaders(cursor: Any) -> None:
    """An array or a record asks the session how to read its parts when it is first fetched.

    By then another thread may be using that session, so it must ask now.
    """
    transformer, several = cursor._tx, len(cursor._results) > 1
    for result in cursor._results:
        if several:
            transformer.set_pgresult(result)
        others = set(map(result.ftype, range(result.nfields))) - _SCALARS
        # A type with no loader of its own, such as an enum, is given as text.
        others = {oid for oid in others if cursor.adapters.get_loader(oid, result.fformat(0))}
        if others <= _ELEMENTS.keys():
            for oid in others:
                transformer.get_loader(_ELEMENTS[oid], result.fformat(0))
        else:
            with suppress(Exception):  # The fetch will raise it again.
                transformer.load_rows(0, result.ntuples, len)
    if several:
        transformer.set_pgresult(cursor.pgresult)
