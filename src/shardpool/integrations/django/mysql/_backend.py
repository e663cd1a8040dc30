"""Django's MySQL backend, loaded on PyMySQL. It knows its driver only by the name `MySQLdb`."""

import pymysql
from django.core.exceptions import ImproperlyConfigured

__all__ = ["DatabaseWrapper"]

pymysql.install_as_MySQLdb()

from django.db.backends.mysql.base import Database, DatabaseWrapper  # noqa: E402

if Database is not pymysql:
    raise ImproperlyConfigured(
        "shardpool's MySQL ENGINE needs PyMySQL, but Django has already loaded mysqlclient. "
        "Call pymysql.install_as_MySQLdb() at the top of your settings."
    )
