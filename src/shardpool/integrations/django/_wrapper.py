"""What a pool changes in Django's `DatabaseWrapper`, for any driver."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import InterfaceError
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper

from shardpool.adapters import keep_forever, process_mark
from shardpool.integrations.django import _checks, _patches
from shardpool.integrations.django._options import identity, max_age, wants_pool
from shardpool.integrations.django._pool import DatabasePool

_patches.apply()
checks.register(_checks.check_databases)


class _Key(NamedTuple):
    """Names the pool of the database that the settings name now: the test runner changes them."""

    vendor: str
    alias: str
    database: str | None
    rest: tuple[Any, ...]


# Any thread adds or removes an entry, in a single step that the dict's own lock guards.
_pools: dict[_Key, DatabasePool] = {}


class Pooling(BaseDatabaseWrapper):  # type: ignore[misc]
    """Goes before a backend's wrapper among the bases, or is put into that class by `install`.

    So its methods reach the backend's through `_django`, and not by `super()`.
    """

    _django: ClassVar[Any]
    _pool_type: ClassVar[Any]
    _borrower_type: ClassVar[Any]

    connection: Any
    rollback_exc: BaseException | None
    _borrower: Any = None
    _wrote_at: set[int]  # the depths of the open `atomic` blocks that have written
    _process: Any = b"\1"  # The mark of the one that connected.
    _latest: tuple[_Key, DatabasePool] | None = None  # On 3.13t a look in `_pools` takes its lock.
    _connecting = _statement_follows = False
    _dial: Callable[[dict[str, Any]], None] | None = None  # Set on a wrapper made for one dial.

    @property
    def pool(self) -> Any:
        """The same object for all of a database's wrappers, until `close_pool()`."""
        pool = self._database_pool()
        return pool and pool.public

    def close_pool(self) -> None:
        """Close the idle connections now, and the others as they return. A query opens another."""
        mine = self._pool_key()
        for key in _pools.copy():
            # Other aliases of the database go too: a test mirror's connections would stop its DROP.
            related = key.alias == mine.alias or key.database == mine.database
            if related and key.vendor == mine.vendor and (pool := _pools.pop(key, None)):
                pool.public.close()

    def connect(self) -> None:
        self._notice_fork()
        if (unclosed := self._borrower) is not None:
            self._borrower = None
            unclosed.abandon()
        settings = self.settings_dict  # All threads share it, so it is written only if need be.
        if isinstance(settings["CONN_MAX_AGE"], str):
            settings["CONN_MAX_AGE"] = max_age(self.alias, settings)  # Django adds it to a time.
        self._process, self._connecting = process_mark(), True
        self._wrote_at, self.rollback_exc = set(), None
        try:
            self._django.connect(self)
        finally:
            self._connecting = False

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Give `connect` a proxy. Any other caller gets a connection that is its alone."""
        if self._dial is not None:
            self._dial(conn_params)
        if not self._connecting or (pool := self._database_pool()) is None:
            return self._own_connection(conn_params)
        borrower = self._borrower_type(self, pool)
        borrower.open(statement_follows=self._statement_follows)
        self._borrower, self._connecting = borrower, False
        return borrower.proxy

    def init_connection_state(self) -> None:
        # The pool sets up each session once, when it opens.
        (self._django if self._borrower is None else BaseDatabaseWrapper).init_connection_state(
            self
        )

    def ensure_connection(self) -> None:
        if not self._process[0]:
            self._notice_fork()
        self._django.ensure_connection(self)

    def get_autocommit(self) -> bool:
        if self.connection is None:
            self._connect_for_a_statement()
        return self._django.get_autocommit(self)  # type: ignore[no-any-return]

    def _cursor(self, name: str | None = None) -> Any:
        if self.connection is None:
            self._connect_for_a_statement()
        return self._django._cursor(self, name)

    def create_cursor(self, name: str | None = None) -> Any:
        if (borrower := self._borrower) is None or self.connection is not borrower.proxy:
            return self._django.create_cursor(self, name)
        return borrower.cursor_types[name is not None](borrower, name)

    def set_rollback(self, rollback: bool) -> None:
        self._django.set_rollback(self, rollback)
        self.rollback_exc = None  # The application knows, so `atomic` has nothing to tell it.

    def is_usable(self) -> bool:
        if (borrower := self._borrower) is None:
            return self.connection is not None and bool(self._django.is_usable(self))
        try:
            return bool(borrower.use(lambda _: self._django.is_usable(borrower.on_connection)))
        except (self.Database.Error, OSError):
            return False

    # PostgreSQL's own asks for the pool at each statement.
    close_if_health_check_failed = BaseDatabaseWrapper.close_if_health_check_failed

    def close_if_unusable_or_obsolete(self) -> None:
        """Django calls this round each request. Whatever `CONN_MAX_AGE` is, none keeps a lease."""
        self._notice_fork()
        if (borrower := self._borrower) is not None:
            borrower.checked.clear()
            if borrower.conn is not None or self.settings_dict["CONN_MAX_AGE"] == 0:
                self.close()
        if self.connection is not None:
            self._django.close_if_unusable_or_obsolete(self)

    def _close(self) -> None:
        self._notice_fork()
        borrower, connection, proxy = self._borrower, self.connection, None
        if borrower is not None:
            if self.in_atomic_block and not self.needs_rollback:
                borrower.note_unseen_writes()
                self.rollback_exc = InterfaceError("the connection was closed within the block")
            # The proxy refers back, and a cycle for each request would bring on collections.
            proxy, borrower.proxy = borrower.proxy, None
            self._borrower = self.connection = None
            borrower.close()
        if connection is not None and connection is not proxy:
            with self.wrap_database_errors:
                connection.close()

    def _own_connection(self, params: dict[str, Any]) -> Any:
        return self._django.get_new_connection(self, params)

    def _connect_for_a_statement(self) -> None:
        self._statement_follows = True
        try:
            self.ensure_connection()
        finally:
            self._statement_follows = False

    def _notice_fork(self) -> None:
        if not self._process[0]:
            self._process = process_mark()
            if self.connection is not None:
                keep_forever((self.connection, self._borrower))
                self.rollback_exc = None  # What the open blocks wrote is the parent's to save.
                self._let_go()

    def _let_go(self) -> None:
        """Do what `close` does, without its checks on the calling thread."""
        borrower, self._borrower, self.connection = self._borrower, None, None
        self.run_on_commit = list[Any]()
        if self.in_atomic_block:
            self.closed_in_transaction = self.needs_rollback = True
        if borrower is not None:
            borrower.close()

    def _database_pool(self) -> DatabasePool | None:
        if self.alias == NO_DB_ALIAS or not wants_pool(self.settings_dict):
            return None
        key, latest = self._pool_key(), self._latest
        if latest is None or latest[0] != key or latest[1].pool.closed:
            pool = _pools.get(key) or _pools.setdefault(key, self._new_pool())
            latest = self._latest = key, pool
        return latest[1]

    def _new_pool(self) -> DatabasePool:
        try:
            return self._pool_type(self)  # type: ignore[no-any-return]
        except (TypeError, ValueError) as error:
            where = f"DATABASES[{self.alias!r}]['OPTIONS']['pool']"
            raise ImproperlyConfigured(f"{where}: {error}") from error

    def _pool_key(self) -> _Key:
        settings = self.settings_dict
        return _Key(self.vendor, self.alias, settings["NAME"], identity(settings))


def install(pooling: type[Pooling]) -> None:
    """Pool Django's own backend, and so each that is built on it. It keeps its name and class."""
    backend = pooling._django
    if not hasattr(backend, "__wrapped__"):
        pooling._django = type(backend.__name__, backend.__bases__, dict(vars(backend)))
        pooling._django.__wrapped__ = backend
        for name, member in (vars(Pooling) | vars(pooling)).items():
            if not name.startswith("__"):
                setattr(backend, name, member)
