"""Django's PostgreSQL backend, with shardpool where it would use psycopg_pool.

A connection always leads to the database that the settings name now, which the test runner
changes. It goes back to the pool when Django closes it or its thread ends, and a forked child never
uses its parent's.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base as postgresql
from django.db.utils import DatabaseErrorWrapper
from django.utils.functional import cached_property
from psycopg import sql
from psycopg.conninfo import make_conninfo

from shardpool.adapters import keep_forever
from shardpool.integrations.django._options import max_age, pool_options, wants_pool
from shardpool.integrations.django._pool import Connection, DatabasePool
from shardpool.integrations.psycopg_pool import PoolClosed
from shardpool.integrations.psycopg_pool._loan import Loan, this_process

__all__ = ["DatabaseWrapper"]

_T = TypeVar("_T")

# By alias, NAME, HOST, PORT and USER. Any thread adds or removes an entry, in a single step that
# the dict's own lock guards.
_pools: dict[tuple[Any, ...], DatabasePool] = {}


class _CheckedForFork(Generic[_T]):
    """A wrapper's attribute that, in a forked child, first drops the parent's connection."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "DatabaseWrapper | None", owner: type | None = None) -> _T:
        if wrapper is None:
            return self  # type: ignore[return-value]
        wrapper._notice_fork()
        try:
            return wrapper.__dict__[self._name]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, wrapper: "DatabaseWrapper", value: _T) -> None:
        wrapper._notice_fork()
        wrapper.__dict__[self._name] = value

    def __delete__(self, wrapper: "DatabaseWrapper") -> None:  # as `mock.patch` does
        wrapper.__dict__.pop(self._name, None)


class _ReportingErrors(DatabaseErrorWrapper):  # type: ignore[misc]
    """Django handles its views' errors, so the pool would not see them otherwise."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            if loan := Loan.of(self.wrapper.connection):
                loan.report(error)
            super().__exit__(kind, error, traceback)


class DatabaseWrapper(postgresql.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them. One thread uses it at a time."""

    # Django reads one of these two before it uses a connection or leaves an `atomic` block.
    connection = _CheckedForFork[Connection | None]()
    closed_in_transaction = _CheckedForFork[bool]()

    _process: object = None  # The one that this wrapper was last used in.
    # What `connect` borrowed, and the set of the thread that called it.
    _borrowed: "tuple[Loan, set[DatabaseWrapper]] | None" = None

    @property
    def pool(self) -> DatabasePool | None:
        """The same object for all of a database's wrappers, until `close_pool()`."""
        if self.alias == NO_DB_ALIAS or not wants_pool(self.settings_dict):
            return None
        key = self._pool_key()
        return _pools.get(key) or _pools.setdefault(key, self._make_pool())

    @cached_property  # type: ignore[untyped-decorator]
    def wrap_database_errors(self) -> _ReportingErrors:
        return _ReportingErrors(self)

    def close_pool(self) -> None:
        # Other aliases of the database go too: a test mirror's connections would stop its DROP.
        alias, database, *_ = self._pool_key()
        for key in _pools.copy():
            if (key[0] == alias or key[1] == database) and (pool := _pools.pop(key, None)):
                pool.close()

    def _pool_key(self) -> tuple[Any, ...]:
        settings = self.settings_dict
        return self.alias, settings["NAME"], settings["HOST"], settings["PORT"], settings["USER"]

    def _make_pool(self) -> DatabasePool:
        params = self.get_connection_params() | {"autocommit": True}
        params.pop("password", None)
        try:
            return DatabasePool(
                # Asked for at each dial, for the subclasses that fetch short-lived passwords.
                lambda: make_conninfo(password=self.get_connection_params().get("password")),
                kwargs=params,
                configure=self._configure_connection,
                **pool_options(self.alias, self.settings_dict),
            )
        except (TypeError, ValueError) as error:
            where = f"DATABASES[{self.alias!r}]['OPTIONS']['pool']"
            raise ImproperlyConfigured(f"{where}: {error}") from error

    def _configure_role(self, connection: Connection) -> bool:
        # Django's version quotes the role on this wrapper's connection, which a dial cannot use.
        if role := self.settings_dict["OPTIONS"].get("assume_role"):
            connection.execute(sql.SQL("SET ROLE {}").format(role))
        return bool(role)

    def connect(self) -> None:
        # Django adds this setting to a time.
        self.settings_dict["CONN_MAX_AGE"] = max_age(self.alias, self.settings_dict)
        if replaced := self._pop_loan():  # It was never closed, and Django is about to forget it.
            replaced.give_away()
        try:
            super().connect()
        finally:
            if loan := Loan.of(self.connection):
                self._borrowed = loan, _this_thread.state.add(self)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Connection:
        while True:
            pool = self.pool
            try:
                return super().get_new_connection(conn_params)  # type: ignore[no-any-return]
            except PoolClosed:
                if pool is self.pool:  # Otherwise `close_pool` replaced it meanwhile.
                    raise

    def _close(self) -> None:
        if (connection := self.connection) is None:
            return
        loan = self._pop_loan()
        if loan and loan.conn is not connection:  # The user has assigned another.
            loan.give_away()
            loan = None
        with self.wrap_database_errors:
            if loan := loan or Loan.of(connection):
                self.connection = None
                loan.release()
            else:
                connection.close()

    def _pop_loan(self) -> Loan | None:
        self._notice_fork()
        if self._borrowed is None:
            return None
        (loan, borrowers), self._borrowed = self._borrowed, None
        borrowers.discard(self)
        return loan

    def _notice_fork(self) -> None:
        if self._process is not (process := this_process()):
            self._process = process
            if (inherited := vars(self).get("connection")) is not None:
                keep_forever(inherited)
                self._let_go()

    def _let_go(self) -> None:
        """Do what `close` does, without its checks on the calling thread."""
        self.connection, self.run_on_commit = None, list[Any]()
        if self.in_atomic_block:
            self.closed_in_transaction = self.needs_rollback = True
        if loan := self._pop_loan():
            loan.release()  # An inherited one is left untouched.


class _ThreadState:
    """Returns a thread's connections when it ends, which Django does only after a request."""

    def __init__(self) -> None:
        self._borrowers: set[DatabaseWrapper] = set()  # Its own lock guards each single step.
        self._pid = 0  # Written by the thread itself.

    def add(self, wrapper: DatabaseWrapper) -> set[DatabaseWrapper]:
        self._pid = os.getpid()
        self._borrowers.add(wrapper)
        return self._borrowers

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        # A forked child collects the state of its parent's other threads, whose locks may be held.
        if self._pid == getpid() and not is_finalizing():
            for wrapper in self._borrowers.copy():
                if not wrapper.allow_thread_sharing:
                    wrapper._let_go()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_this_thread = _ThisThread()
