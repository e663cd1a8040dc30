"""A Flask view with one query, on the pool that `POOL` names, of `SIZE` connections."""

import os

from flask import Flask, request
from psycopg_pool import ConnectionPool

from shardpool import Pool
from shardpool.integrations.wsgi import PoolMiddleware, connection
from shardpool.managers.psycopg import Psycopg

URL, SIZE = os.environ["DATABASE_URL"], int(os.environ["SIZE"])
app = Flask(__name__)

if os.environ["POOL"] == "shardpool":
    app.wsgi_app = PoolMiddleware(app.wsgi_app, Pool(Psycopg(URL), max_total=SIZE))

    @app.get("/")
    def view():
        return connection(request.environ).execute("select 'answer'").fetchone()[0]

else:
    pool = ConnectionPool(URL, min_size=SIZE, open=True)

    @app.get("/")
    def view():
        with pool.connection() as conn:
            return conn.execute("select 'answer'").fetchone()[0]
