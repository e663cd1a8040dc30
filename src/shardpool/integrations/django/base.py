"""Django's PostgreSQL backend, with shardpool where it would use psycopg_pool.

A connection always leads to the database that the settings name now, which the test runner
changes. It goes back to the pool when Django closes it or its thread ends, and a forked child never
uses its parent's.
"""

import os
import threading
from typing import Any

import psycopg
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base as postgresql
from psycopg import sql
from psycopg.conninfo import make_conninfo

from shardpool import Lease, Pool, PoolClosed, PoolTimeout, TooManyWaiters
from shardpool.integrations.django._options import pool_options
from shardpool.managers.psycopg import Psycopg

__all__ = ["DatabaseWrapper"]

_Connection = psycopg.Connection[Any]

# By alias, NAME, HOST, PORT and USER. Any thread adds or removes an entry, in a single step that
# the dict's own lock guards.
_pools: dict[tuple[Any, ...], Pool[_Connection]] = {}


class DatabaseWrapper(postgresql.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them."""

    connection: _Connection | None
    # The lease on `connection`, and the set of the thread that took it. Like all of a wrapper, it
    # is used by one thread at a time.
    _loan: "tuple[Lease[_Connection], set[DatabaseWrapper]] | None" = None

    @property
    def pool(self) -> "_Lender | None":
        if self.alias == NO_DB_ALIAS or self.settings_dict["OPTIONS"].get("pool") is False:
            return None
        return _Lender(self)

    def close_pool(self) -> None:
        # Other aliases of the database go too: a test mirror's connections would stop its DROP.
        alias, database, *_ = self._pool_key()
        for key in _pools.copy():
            if (key[0] == alias or key[1] == database) and (pool := _pools.pop(key, None)):
                pool.close()

    def _pool_key(self) -> tuple[Any, ...]:
        settings = self.settings_dict
        return self.alias, settings["NAME"], settings["HOST"], settings["PORT"], settings["USER"]

    def _make_pool(self) -> Pool[_Connection]:
        params = self.get_connection_params() | {"autocommit": True}
        params.pop("password", None)
        try:
            options = pool_options(self.alias, self.settings_dict)
            manager = Psycopg(
                # Asked for at each dial, for the subclasses that fetch short-lived passwords.
                lambda: make_conninfo(password=self.get_connection_params().get("password")),
                configure=self._configure_connection,
                ping_after=options.pop("ping_after"),
                **params,
            )
            return Pool(manager, max_size=None, **options)
        except (TypeError, ValueError) as error:
            where = f"DATABASES[{self.alias!r}]['OPTIONS']['pool']"
            raise ImproperlyConfigured(f"{where}: {error}") from error

    def _configure_role(self, connection: _Connection) -> bool:
        # Django's version quotes the role on this wrapper's connection, which a dial cannot use.
        if role := self.settings_dict["OPTIONS"].get("assume_role"):
            connection.execute(sql.SQL("SET ROLE {}").format(role))
        return bool(role)

    def _close(self) -> None:
        if self._loan is None:
            super()._close()
            return
        (lease, borrowers), self._loan, self.connection = self._loan, None, None
        borrowers.discard(self)
        lease.release()

    def _abandon(self) -> None:
        """Do what `close` does, without its checks on the calling thread."""
        self._close()
        if self.in_atomic_block:
            self.closed_in_transaction = self.needs_rollback = True


class _Lender:
    """What Django expects of `connection.pool`, for one wrapper."""

    def __init__(self, wrapper: DatabaseWrapper) -> None:
        self._wrapper = wrapper

    @property
    def shardpool(self) -> Pool[_Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`. `close_pool()` replaces it."""
        key = self._wrapper._pool_key()
        return _pools.get(key) or _pools.setdefault(key, self._wrapper._make_pool())

    def open(self) -> None:
        """Do nothing: connections open on demand."""

    def getconn(self) -> _Connection:
        lease = self._acquire()
        borrowers = _this_thread.state.borrowers
        borrowers.add(self._wrapper)
        self._wrapper._loan = lease, borrowers
        return lease.conn

    def _acquire(self) -> Lease[_Connection]:
        while True:
            pool = self.shardpool
            try:
                return pool.acquire()
            except (PoolTimeout, TooManyWaiters) as error:
                raise psycopg.OperationalError(str(error)) from error
            except PoolClosed:
                if pool is self.shardpool:  # Otherwise `close_pool` replaced it meanwhile.
                    raise


class _ThreadState:
    """Returns a thread's connections when it ends, which Django does only after a request."""

    def __init__(self) -> None:
        self.borrowers: set[DatabaseWrapper] = set()

    def __del__(self) -> None:
        for wrapper in self.borrowers.copy():
            if not wrapper.allow_thread_sharing:
                wrapper._abandon()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


def _forget_inherited_connections() -> None:
    for wrapper in _this_thread.state.borrowers.copy():
        wrapper._abandon()  # Releasing an inherited lease leaves the connection untouched.


_this_thread = _ThisThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_connections)
