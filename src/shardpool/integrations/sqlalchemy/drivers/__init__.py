"""What the pool knows of each driver. It asks only what PEP 249 promises of any other."""

from pkgutil import resolve_name

from .base import Driver, DriverOptions

__all__ = ["Driver", "DriverOptions", "driver_for"]

_BY_NAME = {
    "psycopg": "psycopg:PsycopgDriver",
    "asyncpg": "asyncpg:AsyncpgDriver",
    "pymysql": "pymysql:PyMySQLDriver",
    "pysqlite": "pep249:Sqlite3",
    "pg8000": "pep249:Pg8000",
    **dict.fromkeys(("psycopg2", "psycopg2cffi"), "pep249:Psycopg2"),
    **dict.fromkeys(("mysqldb", "mysqlconnector", "mariadbconnector"), "pep249:OtherMySQL"),
    **dict.fromkeys(("cymysql", "aiomysql", "asyncmy"), "pep249:OtherMySQL"),
}


def driver_for(dialect: object) -> type[Driver] | None:
    """Import the class that serves a dialect's connections, if there is one."""
    name = _BY_NAME.get(getattr(dialect, "driver", ""))
    if name is None or getattr(dialect, "dbapi", None) is None:
        return None
    kind: type[Driver] = resolve_name(f"{__name__}.{name}")
    return kind
