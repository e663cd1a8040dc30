"""The app, which gives a pool to each database on Django's PostgreSQL or MySQL backend."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.apps import AppConfig
from django.conf import settings

from shardpool.integrations.django._wrapper import install

__all__ = ["ShardpoolConfig"]

_DJANGOS_MYSQL = "django.db.backends.mysql.base"


class ShardpoolConfig(AppConfig):  # type: ignore[misc]
    name = __package__
    label = "shardpool"

    def __init__(self, *args: Any) -> None:
        """This runs before any model is imported, which would load the backends."""
        super().__init__(*args)
        _install()

    def ready(self) -> None:
        _install()


def _install() -> None:
    # A wrapping backend may import models, so it cannot yet be loaded to see what it wraps.
    engines = [database.get("ENGINE", "") for database in settings.DATABASES.values()]
    mysql = any("mysql" in name for name in engines) or _DJANGOS_MYSQL in sys.modules
    if mysql and find_spec("pymysql"):
        install(import_module(f"{__package__}.mysql.base").MySQLPooling)
    others = [name for name in engines if "mysql" not in name and "sqlite" not in name]
    if others and find_spec("psycopg"):
        install(import_module(f"{__package__}.base").PostgreSQLPooling)
