"""Serve flask_app.py with gunicorn, drive reads and writes at it, and check that none was lost."""

import argparse
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from flask_app import is_postgres, manager_for

WORKERS, THREADS = 3, 8
READS_PER_WRITE = 3
STEPS = 10

# A driver's own message may quote the URL, password and all, so it only picks one of these.
CAUSES = {
    "password": "the password is wrong or missing",
    "does not exist": "the database or the user does not exist",
    "refused": "nothing is listening at that host and port",
    "no such file": "no server is listening on that socket",
    "resolve": "the host name is unknown",
    "timeout": "the server did not answer in time",
    "permission denied": "the user may not create tables",
}


class DemoFailed(Exception):
    pass


def query(database, sql):
    """Run one statement on a connection of its own, apart from the pool under test."""
    with closing(manager_for(database).connect()) as conn:
        cursor = conn.execute(sql)
        rows = cursor.fetchall() if cursor.description else []
        conn.commit()
    return rows


@contextmanager
def own_table(database):
    table = f"shardpool_demo_{uuid.uuid4().hex}"
    try:
        query(database, f"create table {table} (name text primary key)")
    except ImportError:
        raise DemoFailed("PostgreSQL needs libpq and `pip install psycopg`") from None
    except Exception as error:
        causes = (cause for sign, cause in CAUSES.items() if sign in str(error).lower())
        cause = next(causes, "check the URL, and percent-encode any @ : / % in the password")
        raise DemoFailed(f"cannot use the database: {cause} ({type(error).__name__})") from None
    except BaseException:  # Interrupted, perhaps just after the table was made.
        query(database, f"drop table if exists {table}")
        raise
    try:
        yield table
    finally:
        query(database, f"drop table {table}")


@contextmanager
def gunicorn(database, table, budget):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        options = [f"--bind=fd://{listener.fileno()}", f"--threads={THREADS}"]
        options += [f"--workers={WORKERS}"]
        settings = {"DATABASE": database, "TABLE": table, "BUDGET": budget}
        options += ["--log-level=warning", "--graceful-timeout=5", "--no-control-socket"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "flask_app:create_app()"],
            cwd=Path(__file__).parent,
            env=os.environ | {f"GUESTBOOK_{name}": value for name, value in settings.items()},
            pass_fds=[listener.fileno()],
            process_group=0,  # Ctrl-C reaches only this script, which then stops things in order.
        )
    with server:
        try:
            yield port
        finally:
            server.terminate()


def connect(port):
    return closing(HTTPConnection("127.0.0.1", port, timeout=30))


def call(client, method, path, expected=200):
    try:
        client.request(method, path)
        response = client.getresponse()
        body = response.read()
    except (OSError, HTTPException) as error:
        raise DemoFailed(f"{method} {path} got no answer: {error!r}") from None
    if response.status != expected:
        raise DemoFailed(f"{method} {path} gave {response.status}, not {expected}")
    return json.loads(body)


def status(port):
    with connect(port) as client:
        return call(client, "GET", "/status")


def budget_status(budget):
    command = [sys.executable, "-m", "shardpool", "status", "--json", budget]
    return json.loads(subprocess.check_output(command, process_group=0))


def await_workers(port, budget):
    """Each joins the budget as it starts."""
    deadline = time.monotonic() + 30
    while status(port) and len(budget_status(budget)["processes"]) < WORKERS:
        if time.monotonic() > deadline:
            raise DemoFailed("not every worker started")


def drive(port, names, budget):
    """Write each name and read it back, from many clients.

    Returns the requests per second, and the most places of the budget that were seen to be held.
    """
    stop = threading.Event()

    def visit(share):
        with connect(port) as client:
            for name in share:
                if stop.is_set():
                    return
                call(client, "PUT", f"/guests/{name}", 201)
                for _ in range(READS_PER_WRITE):
                    call(client, "GET", f"/guests/{name}")

    began, done, peak = time.perf_counter(), 0, 0
    with ThreadPoolExecutor(THREADS) as clients:
        try:
            for step in range(min(STEPS, len(names))):
                batch = names[step::STEPS]
                visits = clients.map(visit, [batch[n::THREADS] for n in range(THREADS)])
                peak = max(peak, budget_status(budget)["held"])
                list(visits)
                done += len(batch)
                print(f"  {done:>6,} writes, {done * READS_PER_WRITE:>6,} reads", flush=True)
        finally:
            stop.set()
    return done * (1 + READS_PER_WRITE) / (time.perf_counter() - began), peak


def demo(url, writes):
    names = [f"guest-{n}" for n in range(writes)]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        database, budget = url or os.path.join(folder, "db"), os.path.join(folder, "budget")
        table = stack.enter_context(own_table(database))
        port = stack.enter_context(gunicorn(database, table, budget))
        await_workers(port, budget)
        backend = "PostgreSQL" if url else "SQLite"
        print(
            f"Flask on gunicorn, {WORKERS} workers of {THREADS} threads, over {backend}", flush=True
        )
        rate, peak = drive(port, names, budget)
        server = status(port)
        lost = set(names) - {name for (name,) in query(database, f"select name from {table}")}

    free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    print(f"python:  {platform.python_version()}{'t' if free_threaded else ''}")
    print(f"engine:  {server['engine']}")
    print(f"GIL:     {'on' if server['gil'] else 'off'}")
    print(f"rate:    {rate:,.0f} requests/s, with the clients on the same machine")
    print(f"writes:  {writes:,} acknowledged, {len(lost):,} lost")
    print(f"budget:  a peak of {peak} connections, under a limit of {server['limit']}")
    print("worker: ", *(f"{name}={value}" for name, value in server["metrics"].items()))
    print("pool.diagnose():")
    print(textwrap.indent("\n".join(server["findings"]) or "nothing to change", "  "))
    if peak > server["limit"]:
        raise DemoFailed("the workers held more connections than their budget")
    if lost:
        raise DemoFailed("acknowledged writes are missing from the database")
    if free_threaded and server["gil"]:
        raise DemoFailed("the GIL is on in the server, although this build is free-threaded")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "url", nargs="?", help="postgresql://... (default: a temporary SQLite file)"
    )
    parser.add_argument("--writes", type=int, default=2000, help="default: %(default)s")
    arguments, extra = parser.parse_known_args()  # parse_args() would print a split-up URL.
    url = arguments.url and arguments.url.strip()
    if extra or (url is not None and not is_postgres(url)):
        parser.error("expected one URL, like postgresql://user:password@localhost/dbname")
    if arguments.writes < 1:
        parser.error("--writes must be at least 1")

    os.environ.setdefault("PGCONNECT_TIMEOUT", "10")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        demo(url, arguments.writes)
    except DemoFailed as failure:
        sys.exit(f"demo failed: {failure}")
    except KeyboardInterrupt:
        print("demo interrupted", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
