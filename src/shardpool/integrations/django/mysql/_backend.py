"""Django's MySQL backend, loaded on PyMySQL. It knows its driver only by the name `MySQLdb`."""

import sys

import pymysql
from django.core.exceptions import ImproperlyConfigured
from pymysql import constants, converters

__all__ = ["DatabaseWrapper"]

pymysql.install_as_MySQLdb()
# Or Django would load these again under that name, and with them a second `pymysql.err`, whose
# classes no `except pymysql.err.OperationalError` would match.
sys.modules.update({"MySQLdb.constants": constants, "MySQLdb.converters": converters})

from django.db.backends.mysql.base import Database, DatabaseWrapper  # noqa: E402

if Database is not pymysql:
    raise ImproperlyConfigured(
        "shardpool's pool for MySQL needs PyMySQL, but Django has already loaded mysqlclient. "
        "Call pymysql.install_as_MySQLdb() at the top of your settings."
    )
