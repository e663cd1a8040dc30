"""Django's MySQL backend on PyMySQL, with a pool."""

from typing import Any

from shardpool.integrations.django._wrapper import Pooling
from shardpool.integrations.django.mysql import _backend
from shardpool.integrations.django.mysql._params import for_pymysql
from shardpool.integrations.django.mysql._pymysql import MySQLBorrower, MySQLPool

__all__ = ["DatabaseWrapper"]


class MySQLPooling(Pooling):
    _django = _backend.DatabaseWrapper
    _pool_type, _borrower_type = MySQLPool, MySQLBorrower

    def get_connection_params(self) -> dict[str, Any]:
        params: dict[str, Any] = self._django.get_connection_params(self)
        params.pop("pool", None)
        return params

    def _own_connection(self, params: dict[str, Any]) -> Any:
        return self._django.get_new_connection(self, for_pymysql(params))


class DatabaseWrapper(MySQLPooling, _backend.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them."""
