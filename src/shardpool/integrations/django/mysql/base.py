"""Django's MySQL backend on PyMySQL, with a pool."""

from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from pymysql import OperationalError
from pymysql.constants import CR

from shardpool import Lease, Pool, PoolClosed, PoolError
from shardpool.adapters import acquire
from shardpool.integrations.django._options import pool_options
from shardpool.integrations.django._pooling import PoolingWrapper
from shardpool.integrations.django.mysql import _backend
from shardpool.integrations.django.mysql._options import split
from shardpool.managers.pymysql import PyMySQL

__all__ = ["DatabaseWrapper"]


class DatabaseWrapper(PoolingWrapper[Pool[Any]], _backend.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them. One thread uses it at a time."""

    _known_by = "baseline"
    _borrows_from: Pool[Any] | None = None  # Set only while `connect` runs.

    def _pool_for(self, params: dict[str, Any]) -> Pool[Any]:
        params = params | {
            "autocommit": self.settings_dict["AUTOCOMMIT"],
            # Asked for at each dial, for the subclasses that fetch short-lived passwords.
            "password": lambda: self.get_connection_params().get("password", ""),
        }
        for_manager, for_pool = split(pool_options(self.alias, self.settings_dict))
        configure = partial(_configure, self.isolation_level)
        return Pool(PyMySQL(configure=configure, **for_manager, **params), **for_pool)

    def get_connection_params(self) -> dict[str, Any]:
        params: dict[str, Any] = super().get_connection_params()
        params.pop("pool", None)
        if isinstance(password := params.get("password"), str):
            params["password"] = password.encode()  # As mysqlclient does. PyMySQL uses Latin-1.
        return params

    def connect(self) -> None:
        self._borrows_from = self.pool
        try:
            super().connect()
        finally:
            self._borrows_from = None

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Borrow one for `connect`. Any other caller gets one of its own, outside the pool."""
        pool, self._borrows_from = self._borrows_from, None
        if pool is None:
            return super().get_new_connection(conn_params)
        self._hold(lease := self._acquire(pool))
        return lease.conn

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
