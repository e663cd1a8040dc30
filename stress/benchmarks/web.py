"""Rows for whole requests: a client, a web server with one process, and PostgreSQL.

Each side has a server of its own, which is idle in the other's turns. A client keeps its socket
open, and sends its next request when it has the answer to the last.
"""

import socket
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.support.servers import HOST, PgBouncer
from tests.support.web_servers import web_server

from .measure import Side, one_by_one

APPS = Path(__file__).parent / "apps"
SIZE = 4
LOADS = {"below the cap": 2, "above the cap": 32}  # clients, and so the server's threads
GUNICORN = (
    "gunicorn --threads {clients} --keep-alive 600 --no-control-socket --bind {address} "
    "--graceful-timeout 2"  # on 3.13t, a worker whose psycopg_pool is open is slow to exit
)
UVICORN = "uvicorn --no-access-log --timeout-keep-alive 600 --host {{host}} --port {{port}}"
CEILING = {"no pool": None}  # a connection for each thread, so no wait, proxy or pool's work
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


def client(stack, port):
    local = threading.local()

    def get(count):
        if not hasattr(local, "sock"):
            local.sock = stack.enter_context(socket.create_connection((HOST, port), 30))
        for _ in range(count):
            local.sock.sendall(REQUEST)
            response = b""
            while not response.endswith(b"\r\n\r\nanswer"):
                response += (piece := local.sock.recv(4096))
                if not (piece and response.startswith(b"HTTP/1.1 200")):
                    raise RuntimeError(f"wrong answer: {response!r}")

    return one_by_one(get)


def race(sheet, server, app, targets, loads=LOADS, seconds=0.7, **variables):
    """`targets` has, for each peer, the least that our rate should be over its."""
    for load, clients in loads.items():
        words = server.format(clients=clients, address="{host}:{port}").split()
        with ExitStack() as stack:
            logs, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
            for name in "shardpool", *targets:
                url = pgbouncer(stack, sheet.plan.url) if name == "PgBouncer" else sheet.plan.url
                variables |= {"DATABASE_URL": url, "POOL": name, "SIZE": str(SIZE)}
                command = [sys.executable, "-Werror::RuntimeWarning", "-m", *words, app]
                port = stack.enter_context(web_server(command, APPS, variables, logs / name))
                sides.append(Side(name, None, clients, client(stack, port)))
            sheet.race(sides, seconds)
        ours, *peers = sides
        sheet.check(f"{load}: requests a second", [1e9 / ns for ns in ours.figures("ns")], "")
        sheet.check(f"{load}: p99 latency", [ns / 1e6 for ns in ours.figures("p99")], "ms")
        for peer in peers:
            least = targets[peer.name]
            sheet.ratio(f"{load}: rate, over {peer.name}'s", peer, ours, at_least=least)
            crowded = server is GUNICORN and clients > SIZE
            most = 1 if crowded and peer.name in ("Django's pool", "psycopg_pool") else None
            sheet.ratio(f"{load}: p99 latency, over {peer.name}'s", ours, peer, "p99", at_most=most)


def pgbouncer(stack, url):
    """Start it in transaction mode before the server at `url`, and give its own."""
    parts = urlsplit(url)
    server = SimpleNamespace(user=parts.username, password=parts.password, port=parts.port)
    proxy = stack.enter_context(PgBouncer(server, "transaction", SIZE))
    return url.replace(f":{parts.port}/", f":{proxy.port}/")


def flask(sheet):
    race(sheet, GUNICORN, "on_flask:app", {"psycopg_pool": None})


def django(sheet):
    targets = {"Django's pool": 1, "PgBouncer": 1.05, "shardpool, session mode": None} | CEILING
    race(sheet, GUNICORN, "on_django:app", targets, VIEW="reads")


def django_waiting(sheet):
    targets, loads = {"Django's pool": 8, "PgBouncer": 1.1} | CEILING, {"64 clients": 64}
    race(sheet, GUNICORN, "on_django:app", targets, loads, seconds=3, VIEW="waits")


def fastapi(sheet):
    race(sheet, UVICORN, "on_fastapi:app", {"psycopg_pool": None})
