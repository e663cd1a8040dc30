"""A Flask application that records which process wrote each row, and on which session."""

import gc
import os
import sys

from flask import Flask, request

from shardpool import Pool
from shardpool.integrations.wsgi import PoolMiddleware, connection
from shardpool.managers.psycopg import Psycopg

manager = Psycopg(lambda: f"{os.environ['DATABASE_URL']}&application_name={os.getpid()}")
pool = Pool(manager, max_total=5)

# With --preload this leaves an idle connection in the process that forks.
with pool.acquire() as conn:
    conn.execute("select 1")

app = Flask(__name__)
app.wsgi_app = PoolMiddleware(app.wsgi_app, pool)


@app.post("/write/<int:n>")
def write(n):
    connection(request.environ).execute(
        """insert into writes
        select %s, %s, pg_backend_pid(), current_setting('application_name')::int
        from pg_sleep(0.005)""",
        [n, os.getpid()],
    )
    return "written"


@app.get("/echo/<tag>")
def echo(tag):
    statement = "select %s, current_setting('application_name')::int from pg_sleep(0.005)"
    reply, dialled_by = connection(request.environ).execute(statement, [tag]).fetchone()
    gc.collect()  # This would wait for ever for a thread that was running at the fork.
    return f"{reply} on {'my own' if dialled_by == os.getpid() else 'a foreign'} session"


@app.get("/gil")
def gil():
    return "on" if sys._is_gil_enabled() else "off"
