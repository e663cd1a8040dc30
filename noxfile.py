"""Every check, and the demo. `nox` runs what CI runs, and `nox --list` shows the rest.

Sessions share one environment for each interpreter, in .nox/. An interpreter is taken from PATH,
or else fetched by uv or from conda-forge. A session that cannot get one fails.
"""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "none"

HOME = Path(".nox").resolve()
WHEELS = HOME / "wheels"
PROJECT = nox.project.load_toml("pyproject.toml")
FREE_THREADED = ["3.13t", "3.14t"]
REGULAR = "3.11"
COVERED = ("3.14t", "atomics")  # where measuring is cheap, and sees every thread
LEAST_COVERED = 95  # percent of the branches of the core and both pools
IN_FULL = [("3.13t", "native"), COVERED]
BRIEFLY = [(REGULAR, "native"), ("3.14t", "native"), ("3.13t", "atomics")]
# What the interpreter or the engine can make a difference to.
PORTABLE = ["core/contract", "engine", "runtime", "threadpool"]
# The modules that lean most on what a driver or a host does.
ON_OLDEST = [
    "engine/test_ring.py",
    "integrations/test_exporters.py",
    "integrations/django/test_contract.py",
    "integrations/django/test_mysql.py",
    "integrations/psycopg_pool/test_contract.py",
    "integrations/redis/test_async.py",
    "integrations/redis/test_contract.py",
    "integrations/sqlalchemy/test_async.py",
    "integrations/sqlalchemy/test_parity.py",
    "managers/asyncpg",
    "managers/psycopg",
    "managers/pymysql/test_sessions.py",
]
SLOW_TO_BUILD = ["uvloop", "asyncpg", "uwsgi"]  # up to a minute each: 3.13t has no wheels
EXTRAS = PROJECT["project"]["optional-dependencies"]
HOSTS = [name for name in EXTRAS if name != "atomics"]

VERSION_PROBE = """
import sys, sysconfig, ensurepip
print("%d.%d" % sys.version_info[:2] + "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED")))
"""

builds = {}  # by interpreter: the wheels that `prebuild` has under way


def output(*command):
    """What a command prints, or None if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else None


def candidates(session, version):
    """Interpreters that may be `version`, cheapest first."""
    prefix = HOME / f"python-{version}"
    fetched = prefix / ("python.exe" if os.name == "nt" else "bin/python")
    yield from (f"python{version}", "python3", "python", fetched)
    if shutil.which("uv"):
        session.log(f"Getting Python {version} with uv")
        output("uv", "python", "install", version)
        yield output("uv", "python", "find", version)
    package = "python-freethreading" if version.endswith("t") else "python"
    for tool in filter(shutil.which, ["micromamba", "mamba", "conda"]):
        session.log(f"Getting Python {version} from conda-forge with {tool}")
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        wanted = f"{package}={version.removesuffix('t')}"
        session.run(tool, "create", *options, "--prefix", str(prefix), wanted, external=True)
        yield fetched


def interpreter(session, version):
    for candidate in filter(None, candidates(session, version)):
        path = shutil.which(candidate)
        if path and output(path, "-c", VERSION_PROBE) == version:
            return path
    return session.error(
        f"Python {version} was not found. Put python{version} on PATH, or install uv "
        "(pip install uv) or micromamba, either of which nox will use to fetch it."
    )


class Environment:
    """The virtual environment of one interpreter."""

    def __init__(self, session, version, name=None):
        self.session, self.version = session, version
        home = HOME / f"env-{name or version}"
        self.python = str(home / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
        if not os.path.exists(self.python):
            base = interpreter(session, version)
            session.run(base, "-m", "venv", "--clear", str(home), external=True)

    def install(self, *arguments, groups=(), extras=()):
        packages = [*nox.project.dependency_groups(PROJECT, *groups)]
        packages += [package for extra in extras for package in EXTRAS[extra]]
        if self.version in builds and set(packages) & set(SLOW_TO_BUILD):
            builds.pop(self.version).wait()  # if it failed, pip tries again below, and says why
        pip_install(self.python, *arguments, *packages)
        return self

    def run(self, *arguments, engine=None):
        # The `atomics` package turns the GIL on in 3.13t. The native engine is never given
        # PYTHON_GIL, or its check that the GIL stays off would prove nothing.
        forced = engine == "atomics" and self.version == "3.13t"
        variables = {"SHARDPOOL_ENGINE": engine, "PYTHON_GIL": "0" if forced else None}
        self.session.run(self.python, *arguments, env=variables, external=True)

    def pytest(self, suite, *options, engine="native", only=(), brief=False):
        """Run a suite, or `only` these paths in tests/. The session's arguments replace those."""
        selection = [*(f"tests/{path}" for path in only), *["--brief"] * brief]
        arguments = self.session.posargs or ["-n", "2", "--dist", "worksteal", *selection]
        self.run("-m", "pytest", "-q", f"--suite={suite}", *options, *arguments, engine=engine)


@cache
def pip_install(python, *arguments):
    options = ["--prefer-binary", "--find-links", str(WHEELS)]
    nox.command.run([python, "-m", "pip", "install", *options, *arguments], silent=True)


def with_shardpool(session, version, *groups, extras=()):
    """An environment with this checkout installed, and its extension built."""
    environment = Environment(session, version).install("-e", ".")
    return environment.install(groups=groups, extras=["atomics", *extras])


# Sessions run in the order written. Those that need not wait for these wheels come next.
@nox.session
def prebuild(session):
    """Start compiling what 3.13t needs, on the core that the next sessions leave idle."""
    pip = [Environment(session, "3.13t").python, "-m", "pip"]
    command = [*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", WHEELS, *SLOW_TO_BUILD]
    builds["3.13t"] = subprocess.Popen(command)


@nox.session
def lint(session):
    """Check all code with ruff."""
    environment = Environment(session, REGULAR).install(groups=["lint"])
    environment.run("-m", "ruff", "check")
    environment.run("-m", "ruff", "format", "--check")


@nox.session
def types(session):
    """Check the source with strict mypy, and the types that a user's check would see."""
    environment = with_shardpool(session, REGULAR, "types", extras=HOSTS)
    environment.run("-m", "mypy")
    environment.run("-m", "mypy", "tests/project/typed_use.py")


@nox.session
def package(session):
    """Install from an sdist, a wheel and a git URL, with and without a compiler."""
    with_shardpool(session, "3.13t", "package").pytest("packaging")


@nox.session
def docs(session):
    """Build the manual and the API reference, as one site, into build/docs."""
    environment = with_shardpool(session, REGULAR, extras=HOSTS)
    environment.install("-r", "docs/requirements.txt")
    environment.run("-m", "sphinx", "-W", "-q", "-E", "docs", "build/docs")


@nox.session
@nox.parametrize(
    "version,engine",
    [nox.param(*leg, id="-".join(leg)) for leg in [*BRIEFLY[:2], COVERED, IN_FULL[0], BRIEFLY[2]]],
)
def tests(session, version, engine):
    """Run the main suite: in full once for each engine, and briefly elsewhere."""
    environment = with_shardpool(session, version, "tests")
    if (version, engine) in BRIEFLY:
        environment.pytest("main", engine=engine, only=PORTABLE, brief=True)
    elif (version, engine) != COVERED or session.posargs:
        environment.pytest("main", engine=engine)
    else:
        environment.pytest("main", "--cov", "--cov-report=", engine=engine)
        environment.run("-m", "coverage", "report")
        environment.run("-m", "coverage", "json", "-q", "-o", str(report := HOME / "coverage.json"))
        share = json.loads(report.read_text())["totals"]["percent_branches_covered"]
        say = session.log if share >= LEAST_COVERED else session.error
        say(f"{share:.1f}% of branches are covered, and {LEAST_COVERED}% must be")


@nox.session
def gevent(session):
    """Check that the pool refuses to run under gevent's monkey-patching."""
    with_shardpool(session, REGULAR, "pytest").install("gevent").pytest("gevent")


@nox.session
def interleaving(session):
    """Explore the thread schedules of the Python engine and the pool's protocol."""
    with_shardpool(session, REGULAR, "pytest").pytest("interleaving", engine="atomics")


@nox.session
def sanitize(session):
    """Run the C code under ThreadSanitizer, AddressSanitizer and UBSan."""
    with_shardpool(session, "3.13t", "tests").run("-m", "stress.sanitizers")


@nox.session
def integration(session):
    """Test the adapters against real PostgreSQL, MySQL, MariaDB, Redis and WSGI servers."""
    with_shardpool(session, "3.13t", "servers").pytest("servers")


@nox.session
def stacks(session):
    """Test FastAPI and async SQLAlchemy, whose extensions need 3.14t to run without the GIL."""
    with_shardpool(session, "3.14t", "py314t").pytest("py314t")


@nox.session
def oldest(session):
    """Test each adapter on the lowest version that its extra allows, and on compiled psycopg."""
    floors = sorted({each.replace(">=", "==") for extra in EXTRAS.values() for each in extra})
    environment = Environment(session, REGULAR, "oldest")
    environment.install("-e", ".", *floors, groups=["oldest"])
    # The oldest OpenTelemetry cannot be installed beside the package that lists those names, and
    # the oldest redis-py has no figures of its own to compare with.
    options = ["-k", "not latest_conventions and not figures_are_those_of_redis_py"]
    environment.pytest("servers", *options, engine="atomics", only=ON_OLDEST, brief=True)


@nox.session(default=False)
@nox.parametrize("version", FREE_THREADED, ids=FREE_THREADED)
def stress(session, version):
    """Run the stress workloads on both engines. `nox -s stress -- --help` lists the arguments."""
    environment = with_shardpool(session, version, extras=["django", "django-mysql"])
    environment.run("-m", "stress", *session.posargs)
    if not session.posargs:
        environment.run("-m", "stress.budget")
        for database in "postgresql", "mysql":
            environment.run("-m", "stress.workloads.django", "--database", database)


@nox.session(name="stress-short")
def stress_short(session):
    """Run each stress workload briefly, once for each engine."""
    for version, engine in ("3.13t", "atomics"), ("3.14t", "native"):
        environment = with_shardpool(session, version)
        environment.run("-m", "stress", "--short", "--engine", engine)
    environment.run("-m", "stress.budget", "--events", "50")
    environment.install(extras=["django"]).run("-m", "stress.workloads.django", "--short")


@nox.session
def demo(session):
    """Serve a Flask app under gunicorn on 3.13t: over SQLite, or `-- postgresql://...`."""
    environment = with_shardpool(session, "3.13t", "demo", extras=session.posargs and ["psycopg"])
    # Not through `session.run`, which would log the URL and its password.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    command = [environment.python, "docs/examples/demo.py", *session.posargs]
    if subprocess.run(command, env=variables, check=False).returncode:
        session.error("the demo failed")


@nox.session(default=False)
@nox.parametrize("version", FREE_THREADED, ids=FREE_THREADED)
def bench(session, version):
    """Measure shardpool beside its peers. `nox -s bench -- --help` lists the arguments."""
    environment = with_shardpool(session, version)
    environment.install("-r", "stress/benchmarks/requirements.txt")
    environment.run("-m", "stress.benchmarks", *session.posargs)


@nox.session(default=False)
def apps(session):
    """Run real projects from PyPI on their usual pools and on ours. Arguments go to pytest."""
    # LangGraph needs extensions that have no free-threaded wheels.
    environment = Environment(session, REGULAR, "apps").install("-e", ".", groups=["pytest"])
    environment.install("--upgrade", "-r", "tests/apps/requirements.txt")
    environment.pytest("apps", "--timeout=300")


@nox.session(default=False)
def drills(session):
    """Put shardpool and its peers through restarts, full servers and failovers."""
    environment = with_shardpool(session, "3.13t")
    environment.install("-r", "stress/drills/requirements.txt")
    environment.run("-m", "stress.drills", *session.posargs)


@nox.session(default=False)
def charts(session):
    """Draw docs/charts, and print the table, from results saved by `bench -- --json FILE`."""
    environment = Environment(session, "3.14t").install("matplotlib")
    options = ["--out", "docs/charts", "--table"]
    environment.run("-m", "stress.benchmarks.charts", *session.posargs, *options)
