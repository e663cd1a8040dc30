from tests.integration.conftest import (
    db,
    mariadb,
    mysql8,
    mysql_db,
    mysql_server,
    postgres,
    proxy,
    redis_server,
)

__all__ = [
    "db",
    "mariadb",
    "mysql8",
    "mysql_db",
    "mysql_server",
    "postgres",
    "proxy",
    "redis_server",
]
