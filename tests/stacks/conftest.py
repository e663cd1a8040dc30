from tests.integration.conftest import db, postgres, proxy

__all__ = ["db", "postgres", "proxy"]
