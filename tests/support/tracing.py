class Traced:
    """Stands in front of a connection, as a tracing library's proxy does."""

    def __init__(self, conn):
        self._conn = conn

    def __getattr__(self, name):
        return getattr(self._conn, name)
