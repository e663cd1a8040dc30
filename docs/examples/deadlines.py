"""A Flask view fans out queries under a deadline, and a slow request leaves nothing behind.

    DATABASE_URL=postgresql://... flask --app docs/examples/deadlines.py run

GET /report?seconds=0.05 answers with four results. With seconds=60 it answers 504 at its deadline.
By then its queries have been cancelled on the server, and its workers are free for other requests.
"""

import os

from flask import Flask, request

from shardpool import Pool, ThreadPool
from shardpool.managers.psycopg import Psycopg


def create_app(url=None, deadline=1.0):
    app = Flask(__name__)
    pool = app.extensions["pool"] = Pool(Psycopg(url or os.environ["DATABASE_URL"]), max_total=8)
    workers = app.extensions["workers"] = ThreadPool(8)

    def load(part, seconds):
        with pool.acquire() as conn:
            return conn.execute("select %s, pg_sleep(%s)", [part, seconds]).fetchone()[0]

    @app.get("/report")
    def report():
        seconds = request.args.get("seconds", 0.05, float)
        with workers.group(timeout=deadline) as group:
            parts = [group.submit(load, part, seconds) for part in range(4)]
        return [part.result() for part in parts]

    @app.errorhandler(TimeoutError)
    def too_slow(_error):
        return {"error": "the report took too long"}, 504

    return app
