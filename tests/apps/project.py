"""A scratch copy of projects/, and the commands that a user would run in it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.servers import HOST, free_port, listening, run, wait_until


class Project:
    def __init__(self, folder, **variables):
        self.folder = shutil.copytree(Path(__file__).parent / "projects", folder)
        self.env = os.environ | variables

    def python(self, *arguments):
        return run(sys.executable, *arguments, cwd=self.folder, env=self.env)

    def django(self, *arguments):
        return self.python("-m", "django", *arguments)

    def shell(self, code):
        return self.django("shell", "--no-imports", "--command", code).strip()

    def use_settings(self, module):
        """Choose Django's settings, and make sure that they give the pool under test."""
        self.env["DJANGO_SETTINGS_MODULE"] = module
        found = self.shell("from django.db import connection as c; print(type(c.pool).__module__)")
        wanted = "psycopg_pool" if self.env["POOL"] == "usual" else "shardpool"
        assert found.partition(".")[0] == wanted

    @contextmanager
    def running(self, *arguments):
        """Run a module in the background. It must stop cleanly, having logged no traceback."""
        log = self.folder / "log"
        with log.open("w") as output:
            command = [sys.executable, "-m", *arguments]
            options = {"cwd": self.folder, "env": self.env, "stdout": output, "stderr": output}
            with subprocess.Popen(command, **options) as process:
                try:
                    yield
                finally:
                    process.terminate()
                    try:
                        process.wait(60)
                    finally:
                        process.kill()
                        print(log.read_text())  # pytest shows it if the test fails.
        assert process.returncode == 0
        assert "Traceback" not in log.read_text()

    @contextmanager
    def serving(self, application):
        """Run gunicorn with more threads than connections, and give a function that calls it."""
        port = free_port()

        def fetch(path, method="GET", host=HOST):
            request = Request(f"http://{HOST}:{port}{path}", method=method, headers={"Host": host})
            try:
                response = build_opener(ProxyHandler({})).open(request, timeout=60)
            except HTTPError as error:
                response = error
            with response:
                return response.status, response.read().decode()

        options = "--preload", "--threads=8", "--no-control-socket", f"--bind={HOST}:{port}"
        with self.running("gunicorn", *options, application):
            wait_until(lambda: listening(port), "gunicorn", 60)
            yield fetch
