"""Every example runs as a reader would run it, and prints what it promises."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shardpool

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PROMISES = {
    "fan_out.py": ["'apricot': 7, 'banana': 6, 'fig': 3", "10 queries over"],
    "reservoir.py": ["four workers: 4 dials, 4 parked", "the fifth: 0 dials, 4 unparked"],
    "unix_restart.py": ["BEFORE THE RESTART\nAND AFTER IT", "dead connections were replaced"],
}


def run(script, *arguments):
    command = [sys.executable, "-W", "error", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=50)


@pytest.mark.parametrize("name", PROMISES)
def test_an_example_prints_what_it_promises(name):
    result = run(EXAMPLES / name)
    assert (result.returncode, result.stderr) == (0, "")
    for promise in PROMISES[name]:
        assert promise in result.stdout


def test_the_demo_loses_no_write():
    result = run(EXAMPLES / "demo.py", "--writes=40")
    assert (result.returncode, result.stderr) == (0, "")
    gil = "off" if sysconfig.get_config_var("Py_GIL_DISABLED") else "on"
    for line in f"engine: +{shardpool.engine}", f"GIL: +{gil}", "40 acknowledged, 0 lost":
        assert re.search(line, result.stdout)
    assert re.search("a peak of [1-6] connections, under a limit of 6", result.stdout)


@pytest.mark.long
def test_the_demo_ends_with_what_diagnose_found(tmp_path):
    shutil.copy(EXAMPLES / "demo.py", tmp_path)
    app = (EXAMPLES / "flask_app.py").read_text()
    leak = "    pool.acquire().conn\n    app = Flask"
    (tmp_path / "flask_app.py").write_text(app.replace("    app = Flask", leak))
    findings = run(tmp_path / "demo.py", "--writes=5").stdout.partition("pool.diagnose():\n")[2]
    assert "lease" in findings


@pytest.mark.long
def test_the_demo_fails_if_writes_are_lost(tmp_path):
    shutil.copy(EXAMPLES / "demo.py", tmp_path)
    app = (EXAMPLES / "flask_app.py").read_text()
    # With reads that always succeed, only the final count can notice.
    broken = app.replace("on conflict do nothing", "except select 'guest-3'")
    (tmp_path / "flask_app.py").write_text(broken.replace("abort(404)", "pass"))
    result = run(tmp_path / "demo.py", "--writes=5")
    assert result.returncode == 1
    assert "5 acknowledged, 1 lost" in result.stdout


@pytest.mark.long
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path):
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "demo.py", "--writes=100000"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        started = demo.stdout.readline()
        demo.send_signal(signal.SIGTERM)
        _, errors = demo.communicate(timeout=30)  # Ends only once gunicorn has let go of the pipes.
    assert "gunicorn" in started
    assert (demo.returncode, errors) == (130, "demo interrupted\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("url", ["mysql://me:hunter2@{}/db", "postgresql://{}/db hunter2"])
def test_what_is_not_one_postgresql_url_is_refused_without_its_password(url):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = url.format(f"127.0.0.1:{not_listening.getsockname()[1]}")
        result = run(EXAMPLES / "demo.py", *url.split())
    assert result.returncode != 0
    assert "expected one URL" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr
