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

from tests.integration.servers import HOST
from tests.integration.web_servers import web_server

from .measure import Side, one_by_one

APPS = Path(__file__).parent / "apps"
SIZE = 4
LOADS = {"below the cap": 2, "above the cap": 32}  # clients, and so the server's threads
GUNICORN = (
    "gunicorn --threads {clients} --keep-alive 600 --no-control-socket --bind {address} "
    "--graceful-timeout 2"  # on 3.13t, a worker whose psycopg_pool is open is slow to exit
)
UVICORN = "uvicorn --no-access-log --timeout-keep-alive 600 --host {{host}} --port {{port}}"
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


def race(sheet, server, app, peer):
    for load, clients in LOADS.items():
        words = server.format(clients=clients, address="{host}:{port}").split()
        with ExitStack() as stack:
            logs, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
            for name in "shardpool", peer:
                variables = {"DATABASE_URL": sheet.plan.url, "POOL": name, "SIZE": str(SIZE)}
                command = [sys.executable, "-Werror::RuntimeWarning", "-m", *words, app]
                port = stack.enter_context(web_server(command, APPS, variables, logs / name))
                sides.append(Side(name, None, clients, client(stack, port)))
            sheet.race(sides, seconds=0.7)
        ours, theirs = sides
        rates = [1e9 / ns for ns in ours.figures("ns")]
        sheet.check(f"{load}: requests a second", rates, "")
        sheet.ratio(f"{load}: rate, over {peer}'s", theirs, ours)
        sheet.check(f"{load}: p99 latency", [ns / 1e6 for ns in ours.figures("p99")], "ms")
        sheet.ratio(f"{load}: p99 latency, over {peer}'s", ours, theirs, "p99")


def flask(sheet):
    race(sheet, GUNICORN, "on_flask:app", "psycopg_pool")


def django(sheet):
    race(sheet, GUNICORN, "on_django:app", "Django's pool")


def fastapi(sheet):
    race(sheet, UVICORN, "on_fastapi:app", "psycopg_pool")
