"""Throw-away PostgreSQL, PgBouncer, MySQL, MariaDB and Redis servers on loopback.

    with Postgres() as server:
        psycopg.connect(server.url())

Programs come from the machine, or else from conda-forge or Debian. A server keeps its files in a
temporary directory, which goes when the block ends. Needs only the standard library.
"""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

HOST = "127.0.0.1"
CACHE = Path(__file__).resolve().parents[2] / ".nox" / "servers"


def free_port():
    with socket.socket() as sock:
        sock.bind((HOST, 0))
        return sock.getsockname()[1]


def wait_until(condition, what, timeout=20):
    """Poll for something that another process does, and return the condition's true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return result


def listening(port):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, port)) == 0


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def find(program, package, *, also_in=(), cache=CACHE):
    """Return the path of `program`, installing conda-forge's `package` if the machine lacks it."""
    found = shutil.which(program, path=os.pathsep.join(map(str, [*os.get_exec_path(), *also_in])))
    return Path(found) if found else fetch(program, package, cache)


def fetch(program, package, cache=CACHE):
    """Return the path of `program` in conda-forge's `package`, which is installed only once."""
    prefix = cache / package.replace("=", "-")
    cache.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be halfway through.
        if not (prefix / "bin" / program).exists():
            if not shutil.which("micromamba"):
                raise RuntimeError(
                    f"{program} is not installed. Put micromamba on PATH, and {package} will be "
                    "fetched from conda-forge."
                )
            channel = "--override-channels", "-c", "conda-forge"
            run("micromamba", "create", "-y", "-p", prefix, *channel, package)
    return prefix / "bin" / program


def unpack(package):
    """Give a folder with Debian's `package` and what the machine lacks for it, not installed."""
    if not (root := CACHE / package).exists():
        if not shutil.which("apt-get"):
            raise RuntimeError(f"{package} is not installed, and there is no apt-get to fetch it")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for part in "lists/partial", "archives/partial", "root":
                (Path(folder) / part).mkdir(parents=True)
            settings = (
                f"Dir::State::lists={folder}/lists",
                f"Dir::Cache={folder}",
                "Debug::NoLocking=1",
            )
            apt = ["apt-get", *(f"-o{setting}" for setting in settings)]
            run(*apt, "update")
            run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", package)
            for archive in Path(folder).glob("archives/*.deb"):
                run("dpkg-deb", "--extract", archive, f"{folder}/root")
            with suppress(OSError):  # another process has got there first
                os.rename(f"{folder}/root", root)
    return root


def find_daemon(program, package):
    """Return the path of `program`, from Debian's `package` if need be, and its environment."""
    if found := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
        return Path(found), None
    root = unpack(package)
    libraries = ":".join(map(str, [*root.glob("usr/lib/*-gnu*"), *root.glob("lib/*-gnu*")]))
    return root / "usr/sbin" / program, os.environ | {"LD_LIBRARY_PATH": libraries}


class Server:
    """A child process that can be stopped and started again on the same port and files."""

    stop_signal = signal.SIGTERM

    def __enter__(self):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="shardpool-"))
        self._account = {}
        self._process = None
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        log = self.directory / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command(), cwd=self.directory, stdout=output, stderr=output, **self._account
            )
        wait_until(lambda: self._process.poll() is not None or self._ready(), "the server", 60)
        if self._process.returncode is not None:
            raise RuntimeError(f"the server did not start:\n{log.read_text()}")

    def stop(self):
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _make_certificate(self):
        self.certificate, self._key = self.directory / "cert.pem", self.directory / "key.pem"
        run(
            find("openssl", "openssl"),
            *("req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={HOST}"),
            *("-newkey", "rsa:2048", "-addext", f"subjectAltName=IP:{HOST}"),
            *("-keyout", self._key, "-out", self.certificate),
        )
        self._key.chmod(0o600)


class Postgres(Server):
    """PostgreSQL with one superuser. It asks for a password, and offers TLS."""

    user = "shardpool"
    password = "correct-horse"
    stop_signal = signal.SIGINT  # A fast shutdown, which does not wait for clients.

    def url(self, database="postgres", *, tls=False, port=None, **parameters):
        """Return a URL for this server, or for a proxy in front of it at `port`."""
        security = {"sslmode": "verify-full", "sslrootcert": self.certificate}
        query = urlencode((security if tls else {"sslmode": "disable"}) | parameters)
        login = f"{self.user}:{self.password}"
        return f"postgresql://{login}@{HOST}:{port or self.port}/{database}?{query}"

    def _prepare(self):
        self._make_certificate()
        password_file = self.directory / "password"
        password_file.write_text(self.password)
        cache = CACHE
        if os.geteuid() == 0:
            self._leave_root()
            if not all(path.stat().st_mode & 0o001 for path in CACHE.parents[1:]):
                cache = self.directory  # The checkout is out of that account's reach.
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = find("initdb", "postgresql", also_in=debian, cache=cache)
        self._programs = initdb.resolve().parent
        run(
            initdb,
            *("-D", "data", "-U", self.user, "--pwfile", password_file, "-A", "scram-sha-256"),
            *("-E", "UTF8", "--no-locale", "--no-sync"),
            cwd=self.directory,
            **self._account,
        )

    def _leave_root(self):
        """Give the files and the processes to `nobody`, since PostgreSQL refuses to be root."""
        for path in (self.directory, *self.directory.iterdir()):
            shutil.chown(path, "nobody")
        self._account = {"user": "nobody", "extra_groups": []}

    def _command(self):
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            "ssl": "on",
            "ssl_cert_file": self.certificate,
            "ssl_key_file": self._key,
        }
        options = (f"--{name}={value}" for name, value in settings.items())
        return [self._programs / "postgres", "-D", "data", *options]

    def _ready(self):
        command = [self._programs / "pg_isready", "-q", "-h", HOST, "-p", str(self.port)]
        return subprocess.run([*command, "-U", self.user, "-d", "postgres"]).returncode == 0


class PgBouncer(Server):
    """PgBouncer before a `Postgres`, in "session" or "transaction" mode."""

    def __init__(self, postgres, mode, pool_size, **settings):
        self._postgres = postgres
        self._settings = {"pool_mode": mode, "default_pool_size": pool_size, **settings}

    def _prepare(self):
        self._program, self._account["env"] = find_daemon("pgbouncer", "pgbouncer")
        server = self._postgres
        (self.directory / "users").write_text(f'"{server.user}" "{server.password}"\n')
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            **self._settings,
        }
        lines = ["[databases]", f"* = host={HOST} port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.directory / "ini").write_text("\n".join(lines) + "\n")
        if os.geteuid() == 0:
            for path in (self.directory, *self.directory.iterdir()):
                shutil.chown(path, "nobody")

    def _command(self):
        return [self._program, *(["--user=nobody"] if os.geteuid() == 0 else []), "ini"]

    def _ready(self):
        return listening(self.port)


class MySQL(Server):
    """MySQL 8.4 with one superuser. It asks for a password, offers TLS, and has a Unix socket."""

    user = "shardpool"
    password = "correct-horse"

    def __init__(self, **settings):
        self._extra = {name.replace("_", "-"): value for name, value in settings.items()}

    def url(self, database="", *, port=None, **parameters):
        """Return a URL for this server, or for a proxy in front of it at `port`."""
        query = urlencode(parameters or {"ssl_disabled": "true"})
        return f"mysql://{self.user}:{self.password}@{HOST}:{port or self.port}/{database}?{query}"

    def _prepare(self):
        self._make_certificate()
        self.unix_socket = self.directory / "socket"
        (self.directory / "data").mkdir()
        self._install()
        (self.directory / "init").write_text(
            f"create user if not exists {self.user} identified by '{self.password}';\n"
            f"grant all on *.* to {self.user} with grant option;\n"
        )

    def _install(self):
        self._program = fetch("mysqld", "mysql-server=8.4")  # The machine's may be MariaDB's.
        run(*self._command(), "--initialize-insecure")

    def _own_settings(self):
        return {
            "mysqlx": 0,
            "skip-log-bin": 1,
            "innodb-redo-log-capacity": "8M",
            # For the default method, PyMySQL needs TLS or the cryptography package.
            "mysql-native-password": "on",
            "authentication-policy": "mysql_native_password",
        }

    def _command(self):
        settings = {
            "basedir": self._program.resolve().parents[1],
            "datadir": self.directory / "data",
            "tmpdir": self.directory,
            "bind-address": HOST,
            "port": self.port,
            "socket": self.unix_socket,
            "skip-name-resolve": "on",
            "character-set-server": "utf8mb4",
            "innodb-buffer-pool-size": "16M",
            "innodb-flush-log-at-trx-commit": 0,
            "innodb-doublewrite": "off",
            "ssl-cert": self.certificate,
            "ssl-key": self._key,
            **self._own_settings(),
            **self._extra,
        }
        if (self.directory / "init").exists():
            settings["init-file"] = self.directory / "init"
        if os.geteuid() == 0:
            settings["user"] = "root"
        options = (f"--{name}={value}" for name, value in settings.items())
        return [self._program, "--no-defaults", *options]

    def _ready(self):
        """It listens before it has run `init`, and greets only afterwards."""
        with suppress(OSError), socket.create_connection((HOST, self.port), timeout=5) as sock:
            return bool(sock.recv(1))
        return False


class MariaDB(MySQL):
    """MariaDB, set up in the same way. With `ssl=0` it offers no TLS."""

    def _install(self):
        self._program, self._account["env"] = find_daemon("mariadbd", "mariadb-server-core")
        # mariadb-install-db would do this, but it needs the client's package too.
        tables = next(self._program.resolve().parents[1].glob("share/m*/m*_system_tables.sql"))
        script = f"create database mysql;\nuse mysql;\n{tables.read_text()}"
        run(*self._command(), "--bootstrap", input=script, **self._account)

    def _own_settings(self):
        return {"innodb-log-file-size": "4M"}


class Redis(Server):
    """Redis with a password and no persistence. It speaks TLS on a second port."""

    password = "battery-staple"

    def url(self, *, tls=False, port=None):
        """Return a URL for this server, or for a proxy in front of it at `port`."""
        address = f":{self.password}@{HOST}:{port or (self.tls_port if tls else self.port)}/0"
        if tls:
            return f"rediss://{address}?{urlencode({'ssl_ca_certs': self.certificate})}"
        return f"redis://{address}"

    def _prepare(self):
        self._make_certificate()
        self._program = find("redis-server", "redis-server")
        self.tls_port = free_port()

    def _command(self):
        settings = {
            "bind": HOST,
            "port": self.port,
            "requirepass": self.password,
            "save": "",
            "tls-port": self.tls_port,
            "tls-cert-file": self.certificate,
            "tls-key-file": self._key,
            "tls-auth-clients": "no",
        }
        options = (word for name, value in settings.items() for word in (f"--{name}", str(value)))
        return [self._program, *options]

    def _ready(self):
        return listening(self.port) and listening(self.tls_port)
