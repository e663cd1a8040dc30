"""A server that counts its sessions, and worker processes that use it under a budget.

with Fleet(path, limit=4) as fleet:
    worker = fleet.start()
    worker.load(8)
"""

import atexit
import functools
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.pages import ROOT
from tests.support.threads import PATIENCE, eventually

HOST = "127.0.0.1"
FIRST_RELEASE = "1376aeb"


@functools.cache
def first_release():
    """The folder of its source, from git."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return f"{folder}/src"


def switch(link, release):
    """Point a link at a new folder, as a deploy does."""
    link.with_name(release).mkdir()
    (following := link.with_name("next")).symlink_to(release)
    following.replace(link)


class Server:
    """A client sends its pid, and has a session from our answer until we see it hang up.

    Only the server's thread writes. Others read one value, or one copy, at a time.
    """

    def __init__(self):
        self.sessions = {}  # socket to pid
        self.peak = self.dials = 0
        self.at_peak = Counter()  # sessions by pid
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def held(self):
        return Counter(self.sessions.copy().values())

    def close(self):
        self._stopping = True
        with suppress(OSError):  # a session that ended has woken it first
            socket.create_connection((HOST, self.port)).close()
        self._thread.join()

    def _serve(self):
        while not self._stopping:
            for key, _ in self._selector.select():
                if key.fileobj is self._listener:
                    self._selector.register(self._listener.accept()[0], selectors.EVENT_READ)
                elif key.fileobj.fileno() >= 0:
                    self._read(key.fileobj)
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _read(self, sock):
        with suppress(OSError):
            if pid := sock.recv(32):
                for key, _ in self._selector.select(0):  # what has ended by now does not count
                    if key.fileobj in self.sessions:
                        self._end(key.fileobj)
                self.sessions[sock] = int(pid)
                self.dials += 1
                if len(self.sessions) > self.peak:
                    self.peak, self.at_peak = len(self.sessions), self.held()
                sock.sendall(b"+")
                return
        self._end(sock)

    def _end(self, sock):
        self.sessions.pop(sock, None)
        self._selector.unregister(sock)
        sock.close()


class Worker:
    """Calls on it are those of `worker.Worker`, made in that process."""

    def __init__(self, fleet, line):
        self._fleet, self._line, self._file = fleet, line, line.makefile("rw")
        line.settimeout(3 * PATIENCE)
        self.pid = int(self._file.readline())

    def __getattr__(self, name):
        def call(*args):
            print(json.dumps([name, *args]), file=self._file, flush=True)
            result, error = json.loads(self._file.readline())
            assert error is None, error
            return result

        return call

    def fork(self, how="python"):
        self.split(how)
        return self._fleet.accept()

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self):
        self._fleet.workers.remove(self)
        self.send_signal(signal.SIGKILL)
        eventually(self._has_ended)
        with suppress(OSError):
            self._file.close()
        self._line.close()

    def _has_ended(self):
        try:
            status = Path(f"/proc/{self.pid}/status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True
        return "State:\tZ" in status and "Threads:\t1\n" in status


class Fleet:
    def __init__(self, path, limit):
        self.path, self.limit = str(path), limit
        self.server = Server()
        self.workers = []
        self._children = []
        self._door = socket.create_server((HOST, 0), backlog=512)
        self._door.settimeout(3 * PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers.copy():
            worker.kill()
        for child in self._children:
            child.kill()
            child.wait()
        self._door.close()
        self.server.close()

    def start(self, kind="threads", limit=None, path=None, *, old=False, prefix=()):
        """A new process, of the first release if `old`. It makes its pool at its first use."""
        door = self._door.getsockname()[1]
        settings = door, self.server.port, path or self.path, limit or self.limit, kind
        command = [*prefix, sys.executable, "-m", "tests.support.worker", *map(str, settings)]
        environment = os.environ.copy()
        if old:  # its extension is not built
            environment |= {"PYTHONPATH": first_release(), "SHARDPOOL_ENGINE": "atomics"}
            environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each would compile it all
        self._children.append(subprocess.Popen(command, cwd=ROOT, env=environment))
        worker = self.accept()
        assert worker.source().startswith(first_release()) if old else True
        return worker

    def accept(self):
        self.workers.append(worker := Worker(self, self._door.accept()[0]))
        return worker

    def shares(self, *workers):
        held = self.server.held()
        return [held[worker.pid] for worker in workers]
