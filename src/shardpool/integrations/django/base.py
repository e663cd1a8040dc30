"""Django's PostgreSQL backend, with shardpool where it would use psycopg_pool."""

from typing import Any

from django.db.backends.postgresql import base as postgresql
from django.db.utils import DatabaseErrorWrapper
from django.utils.functional import cached_property
from psycopg import sql
from psycopg.conninfo import make_conninfo

from shardpool.integrations.django._options import pool_options
from shardpool.integrations.django._pool import Connection, DatabasePool
from shardpool.integrations.django._pooling import PoolingWrapper
from shardpool.integrations.psycopg_pool import PoolClosed
from shardpool.integrations.psycopg_pool._loan import Loan

__all__ = ["DatabaseWrapper"]

_DEFAULTS = {"max_lifetime": 1800, "num_workers": None}  # Those of `shardpool.Pool`.


class _ReportingErrors(DatabaseErrorWrapper):  # type: ignore[misc]
    """Django handles its views' errors, so the pool would not see them otherwise."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            if loan := Loan.of(self.wrapper.connection):
                loan.report(error)
            super().__exit__(kind, error, traceback)


class DatabaseWrapper(PoolingWrapper[DatabasePool], postgresql.DatabaseWrapper):  # type: ignore[misc]
    """One thread's handle on one database, as Django makes them. One thread uses it at a time."""

    _known_by = "pgconn"

    @cached_property  # type: ignore[untyped-decorator]
    def wrap_database_errors(self) -> _ReportingErrors:
        return _ReportingErrors(self)

    def _pool_for(self, params: dict[str, Any]) -> DatabasePool:
        params = params | {"autocommit": True}
        params.pop("password", None)
        options = _DEFAULTS | pool_options(
            self.alias,
            self.settings_dict,
            more_numbers=["reconnect_timeout"],
            more_hooks=["reconnect_failed", "connection_class"],
        )
        if not callable(options["check"]):  # Any other true value only asks for a ping.
            options["check"] = None
        return DatabasePool(
            # Asked for at each dial, for the subclasses that fetch short-lived passwords.
            lambda: make_conninfo(password=self.get_connection_params().get("password")),
            kwargs=params,
            configure=self._configure_connection,
            **options,
        )

    def _configure_role(self, connection: Connection) -> bool:
        # Django's version quotes the role on this wrapper's connection, which a dial cannot use.
        if role := self.settings_dict["OPTIONS"].get("assume_role"):
            connection.execute(sql.SQL("SET ROLE {}").format(role))
        return bool(role)

    def connect(self) -> None:
        try:
            super().connect()
        finally:
            if loan := Loan.of(self.connection):
                self._hold(loan)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Connection:
        while True:
            pool = self.pool
            try:
                return super().get_new_connection(conn_params)  # type: ignore[no-any-return]
            except PoolClosed:
                if pool is self.pool:  # Otherwise `close_pool` replaced it meanwhile.
                    raise

    def _close_unheld(self) -> None:
        if loan := Loan.of(self.connection):
            self.connection = None
            loan.release()
        else:
            self.connection.close()
