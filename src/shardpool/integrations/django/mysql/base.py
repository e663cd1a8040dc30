"""Django's MySQL backend on PyMySQL, with a pool.

A connection always leads to the database that the settings name now, which the test runner changes.
"""

from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from pymysql import OperationalError
from pymysql.constants import CR

from shardpool import Lease, Pool, PoolClosed, PoolError
from shardpool.adapters import acquire, from_text
from shardpool.integrations.django._leasing import LeasingWrapper
from shardpool.integrations.django.mysql import _backend
from shardpool.integrations.django.mysql._options import pool_options, wants_pool
from shardpool.managers.pymysql import PyMySQL

__all__ = ["DatabaseWrapper"]

# By alias, NAME, HOST, PORT and USER. Any thread adds or removes an entry, in a single step that
# the dict's own lock guards.
_pools: dict[tuple[Any, ...], Pool[Any]] = {}


class DatabaseWrapper(LeasingWrapper, _backend.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them. One thread uses it at a time."""

    _borrows_from: Pool[Any] | None = None  # Set only while `connect` runs.

    @property
    def pool(self) -> Pool[Any] | None:
        """The same `Pool` for all of a database's wrappers, until `close_pool()`."""
        if self.alias == NO_DB_ALIAS or not wants_pool(self.settings_dict):
            return None
        settings = self.settings_dict
        key = self.alias, settings["NAME"], settings["HOST"], settings["PORT"], settings["USER"]
        return _pools.get(key) or _pools.setdefault(key, self._make_pool())

    def close_pool(self) -> None:
        """Close the idle connections now, and the others as they return. A query opens another."""
        for key in _pools.copy():
            if key[0] == self.alias and (pool := _pools.pop(key, None)):
                pool.close()

    def _make_pool(self) -> Pool[Any]:
        params: dict[str, Any] = self.get_connection_params() | {
            "autocommit": self.settings_dict["AUTOCOMMIT"],
            # Asked for at each dial, for the subclasses that fetch short-lived passwords.
            "password": lambda: self.get_connection_params().get("password", ""),
        }
        try:
            for_manager, for_pool = pool_options(self.alias, self.settings_dict)
            configure = partial(_configure, self.isolation_level)
            return Pool(PyMySQL(configure=configure, **for_manager, **params), **for_pool)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DATABASES[{self.alias!r}]: {error}") from error

    def get_connection_params(self) -> dict[str, Any]:
        params: dict[str, Any] = super().get_connection_params()
        params.pop("pool", None)
        return params

    def connect(self) -> None:
        self._borrows_from = self.pool
        try:
            # Django adds this setting to a time.
            settings = self.settings_dict
            settings["CONN_MAX_AGE"] = from_text("CONN_MAX_AGE", settings["CONN_MAX_AGE"])
            super().connect()
        finally:
            self._borrows_from = None

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Borrow one for `connect`. Any other caller gets one of its own, outside the pool."""
        pool, self._borrows_from = self._borrows_from, None
        if pool is None:
            return super().get_new_connection(conn_params)
        return self._hold(self._acquire(pool))

    def _acquire(self, pool: Pool[Any]) -> Lease[Any]:
        try:
            return acquire(pool, pool.config.acquire_timeout)
        except PoolError as error:
            if isinstance(error, PoolClosed) and (new := self.pool) and new is not pool:
                return self._acquire(new)  # `close_pool` replaced it meanwhile.
            raise OperationalError(CR.CR_UNKNOWN_ERROR, str(error)) from error

    def init_connection_state(self) -> None:
        if self._held:  # `_configure` has done MySQL's part, once for the connection's life.
            BaseDatabaseWrapper.init_connection_state(self)
        else:
            super().init_connection_state()


def _configure(isolation_level: str | None, conn: Any) -> None:
    """Set what Django sets in a new session. Its own method needs the wrapper's connection."""
    with conn.cursor() as cursor:
        cursor.execute("SET SQL_AUTO_IS_NULL = 0")
        if isolation_level:
            cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation_level.upper()}")
