"""Which pool a `DatabaseWrapper` borrows from, for any driver.

It is always that of the database which the settings name now, as the test runner changes them.
"""

from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS

from shardpool.integrations.django._leasing import LeasingWrapper
from shardpool.integrations.django._options import max_age, wants_pool


class _Closeable(Protocol):
    @property
    def closed(self) -> bool: ...
    def close(self) -> object: ...


_P = TypeVar("_P", bound=_Closeable)


class _Key(NamedTuple):
    vendor: str
    alias: str
    database: str | None
    login: tuple[Any, ...]


# Any thread adds or removes an entry, in a single step that the dict's own lock guards.
_pools: dict[_Key, Any] = {}


class PoolingWrapper(LeasingWrapper, Generic[_P]):
    """Goes before a backend's wrapper among the bases."""

    # What it last found in `_pools`. On 3.13t each look there takes the dict's lock.
    _latest: tuple[_Key, _P] | None = None

    @property
    def pool(self) -> _P | None:
        """The same object for all of a database's wrappers, until `close_pool()`."""
        if self.alias == NO_DB_ALIAS or not wants_pool(self.settings_dict):
            return None
        key, latest = self._pool_key(), self._latest
        if latest is None or latest[0] != key or latest[1].closed:
            pool = _pools.get(key) or _pools.setdefault(key, self._new_pool())
            latest = self._latest = key, pool
        return latest[1]

    def close_pool(self) -> None:
        """Close the idle connections now, and the others as they return. A query opens another."""
        mine = self._pool_key()
        for key in _pools.copy():
            # Other aliases of the database go too: a test mirror's connections would stop its DROP.
            related = key.alias == mine.alias or key.database == mine.database
            if related and key.vendor == mine.vendor and (pool := _pools.pop(key, None)):
                pool.close()

    def connect(self) -> None:
        settings = self.settings_dict  # All threads share it, so it is written only if need be.
        if (seconds := max_age(self.alias, settings)) is not settings.get("CONN_MAX_AGE"):
            settings["CONN_MAX_AGE"] = seconds  # Django adds this to a time.
        super().connect()

    def _new_pool(self) -> _P:
        params = self.get_connection_params()
        try:
            return self._pool_for(params)
        except (TypeError, ValueError) as error:
            where = f"DATABASES[{self.alias!r}]['OPTIONS']['pool']"
            raise ImproperlyConfigured(f"{where}: {error}") from error

    def _pool_for(self, params: dict[str, Any]) -> _P:
        """Make a pool that connects with these. A bad option is a `TypeError` or `ValueError`."""
        raise NotImplementedError

    def _pool_key(self) -> _Key:
        settings = self.settings_dict
        login = settings["HOST"], settings["PORT"], settings["USER"]
        return _Key(self.vendor, self.alias, settings["NAME"], login)
