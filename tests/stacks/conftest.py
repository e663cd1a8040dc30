from tests.integration.conftest import db, mariadb, postgres, proxy, redis_server

__all__ = ["db", "mariadb", "postgres", "proxy", "redis_server"]
