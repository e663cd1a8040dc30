"""Django's PostgreSQL backend, with shardpool where it would use psycopg_pool."""

from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.postgresql import base as postgresql
from psycopg import Connection, IsolationLevel, sql

from shardpool.integrations.django._postgresql import PostgreSQLBorrower, PostgreSQLPool
from shardpool.integrations.django._wrapper import Pooling
from shardpool.integrations.psycopg_pool import ConnectionPool

__all__ = ["DatabaseWrapper"]


class PostgreSQLPooling(Pooling):
    _django = postgresql.DatabaseWrapper
    _pool_type, _borrower_type = PostgreSQLPool, PostgreSQLBorrower

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        self.isolation_level = self._chosen_isolation_level() or IsolationLevel.READ_COMMITTED
        return Pooling.get_new_connection(self, conn_params)

    def _chosen_isolation_level(self) -> IsolationLevel | None:
        options = self.settings_dict["OPTIONS"]
        if "isolation_level" not in options:
            return None
        try:
            return IsolationLevel(options["isolation_level"])
        except ValueError:
            raise ImproperlyConfigured(
                f"Invalid transaction isolation level {options['isolation_level']} specified. "
                "Use one of the psycopg.IsolationLevel values."
            ) from None

    def _configure_role(self, connection: Any) -> bool:
        # Django's version quotes the role on this wrapper's connection, which a dial cannot use.
        if role := self.settings_dict["OPTIONS"].get("assume_role"):
            connection.execute(sql.SQL("SET ROLE {}").format(role))
        return bool(role)


class DatabaseWrapper(PostgreSQLPooling, postgresql.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them."""

    if TYPE_CHECKING:

        @property
        def pool(self) -> ConnectionPool[Connection[Any]] | None: ...
