"""A guest book in Flask: each request gets one pooled connection, and commits if it succeeds.

    gunicorn --workers 3 --threads 8 --chdir docs/examples 'flask_app:create_app()'

GUESTBOOK_DATABASE is a SQLite file (guestbook.db by default) or a postgresql:// URL. However many
workers there are, they have at most 6 connections between them, through the file GUESTBOOK_BUDGET.
"""

import os
import sys

from flask import Flask, abort, request

import shardpool
from shardpool import Budget, Pool
from shardpool.integrations.wsgi import PoolMiddleware, connection
from shardpool.managers.sqlite import SQLite


def is_postgres(database):
    return database.startswith(("postgresql://", "postgres://"))


def manager_for(database):
    if is_postgres(database):
        from shardpool.managers.psycopg import Psycopg

        return Psycopg(database)
    return SQLite(database)


def create_app():
    database = os.environ.get("GUESTBOOK_DATABASE", "guestbook.db")
    table = os.environ.get("GUESTBOOK_TABLE", "guests")
    mark = "%s" if is_postgres(database) else "?"

    budget = Budget(6, path=os.environ.get("GUESTBOOK_BUDGET", "guestbook.budget"))
    pool = Pool(manager_for(database), budget=budget)
    with pool.acquire() as conn:
        conn.execute(f"create table if not exists {table} (name text primary key)")

    app = Flask(__name__)
    app.wsgi_app = PoolMiddleware(app.wsgi_app, pool)

    @app.put("/guests/<name>")
    def sign(name):
        sql = f"insert into {table} values ({mark}) on conflict do nothing"
        connection(request.environ).execute(sql, (name,))
        return {"name": name}, 201

    @app.get("/guests/<name>")
    def look_up(name):
        sql = f"select 1 from {table} where name = {mark}"
        if connection(request.environ).execute(sql, (name,)).fetchone() is None:
            abort(404)
        return {"name": name}

    @app.get("/status")
    def status():
        metrics = pool.metrics()
        names = "acquires", "created", "closed", "live", "idle", "yielded", "waits", "timeouts"
        return {
            "limit": budget.limit,
            "engine": shardpool.engine,
            "gil": sys.version_info < (3, 13) or sys._is_gil_enabled(),
            "metrics": {name: getattr(metrics, name) for name in (*names, "poisoned", "leaked")},
            "findings": [str(finding) for finding in pool.diagnose()],
        }

    return app
