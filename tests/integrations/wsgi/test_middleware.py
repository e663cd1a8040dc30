"""The middleware, first under a server that the test plays step by step, then under real ones."""

import http.client
import io
import os
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest

from shardpool import Manager, Pool, PoolError, PoolTimeout
from shardpool.integrations.wsgi import PoolMiddleware, connection, release
from shardpool.managers.sqlite import SQLite
from tests.support.pages import ROOT
from tests.support.threads import eventually

TEXT = [("Content-Type", "text/plain")]
FOUR_BYTES = [*TEXT, ("Content-Length", "4")]


class CommitFailed(Exception):
    pass


class Recorder(Manager):
    """Writes its calls into the list in which the server notes what it has sent."""

    def __init__(self):
        self.events = []
        self.commits_fail = False
        self.vouches = True

    def connect(self):
        return object()

    def commit(self, conn):
        if self.commits_fail:
            raise CommitFailed
        self.events.append("commit")

    def reset(self, conn):
        self.events.append("return")

    def survives(self, conn, error):
        return self.vouches


class Server:
    def __init__(self, **pool_options):
        self.manager = Recorder()
        self.events = self.manager.events
        self.pool = Pool(self.manager, max_total=1, **{"acquire_timeout": 0.01} | pool_options)
        self.pool.acquire(timeout=10).release()
        self.events.clear()
        self.status = self.headers = None

    def start_response(self, status, headers, exc_info=None):
        assert self.status is None
        self.status, self.headers = int(status[:3]), dict(headers)
        return self.events.append

    def call(self, app, method="GET", **options):
        environ = {"REQUEST_METHOD": method, "wsgi.file_wrapper": FileWrapper}
        setup_testing_defaults(environ)
        body = PoolMiddleware(app, self.pool, **options)(environ, self.start_response)
        assert self.status is not None, "some servers read the status before they iterate"
        return body

    def serve(self, app, method="GET", **options):
        """Send the whole body. Like some real servers, never call its close()."""
        self.body = self.call(app, method, **options)
        for piece in self.body:
            self.events.append(piece)
        return self.events


@pytest.fixture
def server():
    server = Server()
    yield server
    assert server.pool.metrics().leaked == 0
    assert server.pool.close(wait=10), "a lease is still out"


def responding(make_body, status="200 OK", headers=TEXT):
    def app(environ, start_response):
        assert connection(environ) is connection(environ)
        start_response(status, headers)
        return make_body()

    return app


def pieces():
    yield b"ab"
    yield b"cd"


def writing(environ, start_response):
    connection(environ)
    write = start_response("200 OK", FOUR_BYTES)
    write(b"ab")
    write(b"cd")
    return []


def lazy(environ, start_response):
    start_response("200 OK", FOUR_BYTES)
    yield b"ab"
    connection(environ)
    yield b"cd"


class Subclass(list):
    pass


DONE = ["commit", "return"]
SHAPES = {
    "list": (responding(lambda: [b"ab", b"cd"]), [*DONE, b"ab", b"cd"]),
    "list subclass": (responding(lambda: Subclass([b"ab"])), [*DONE, b"ab"]),
    "stream": (responding(pieces), [b"ab", b"cd", *DONE]),
    "sized stream": (responding(pieces, headers=FOUR_BYTES), [b"ab", *DONE, b"cd"]),
    "empty stream": (responding(lambda: iter(())), DONE),
    "204": (responding(lambda: iter([b""]), "204 No Content"), DONE),
    "length 0": (responding(lambda: iter([b""]), headers=[("content-length", "0")]), DONE),
    "write": (writing, [b"ab", *DONE, b"cd"]),
    "first use in the body": (lazy, [b"ab", *DONE, b"cd"]),
}


def test_release_commits_and_returns_the_connection_and_the_next_call_takes_another(server):
    def app(environ, start_response):
        release(environ)
        connection(environ)
        release(environ)
        server.events.append(server.pool.metrics().idle)
        connection(environ)
        start_response("409 Conflict", TEXT)
        return []

    assert server.serve(app) == ["commit", "return", 1, "return"]


def test_a_release_whose_commit_fails_raises_and_returns_the_connection(server):
    def app(environ, start_response):
        connection(environ)
        with pytest.raises(CommitFailed):
            release(environ)
        assert server.events == ["return"]
        start_response("409 Conflict", TEXT)
        return []

    server.manager.commits_fail = True
    server.serve(app)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_commit_comes_before_the_response_is_complete(server, shape):
    app, expected = SHAPES[shape]
    assert server.serve(app) == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_a_failed_commit_raises_with_the_response_incomplete(server, shape):
    app, expected = SHAPES[shape]
    server.manager.commits_fail = True
    with pytest.raises(CommitFailed):
        server.serve(app)
    assert server.events == [*expected[: expected.index("commit")], "return"]


def test_the_headers_alone_complete_the_answer_to_head(server):
    assert server.serve(responding(pieces, headers=FOUR_BYTES), "HEAD")[:2] == DONE


@pytest.mark.parametrize("make_body", [pieces, list])
@pytest.mark.parametrize(
    ("status", "options", "committed"),
    [
        (201, {}, True),
        (303, {}, True),
        (400, {}, False),
        (500, {}, False),
        (401, {"commit_below": 500}, True),
        (500, {"commit_below": 500}, False),
    ],
)
def test_the_status_decides_the_commit(server, make_body, status, options, committed):
    events = server.serve(responding(make_body, f"{status} Whatever"), **options)
    assert (server.status, "commit" in events, events.count("return")) == (status, committed, 1)


def test_after_an_error_status_the_manager_must_vouch_for_the_connection(server):
    server.manager.vouches = False
    assert server.serve(responding(list, "500 Oops")) == []
    assert server.pool.metrics().poisoned == 1


@pytest.mark.parametrize("sent", [0, 1, 2])
def test_an_error_in_the_body_does_not_commit_even_after_its_last_byte(server, sent):
    def body():
        yield from [b"ab", b"cd"][:sent]
        raise KeyError

    with pytest.raises(KeyError):
        server.serve(responding(body, headers=FOUR_BYTES))
    assert server.events == ([b"ab", "return"] if sent else ["return"])


@pytest.mark.parametrize(("error", "events"), [(KeyError, ["return"]), (SystemExit, [])])
def test_an_error_in_the_application_is_judged_as_in_a_with_block(server, error, events):
    def fail():
        raise error

    with pytest.raises(error):
        server.serve(responding(fail))
    assert (server.events, server.status) == (events, None)


def test_an_error_page_given_with_exc_info_replaces_the_response(server):
    def app(environ, start_response):
        connection(environ)
        start_response("200 OK", FOUR_BYTES)(b"good")
        start_response("302 Found", TEXT, (KeyError, KeyError(), None))
        return [b"sorry"]

    assert (server.serve(app), server.status) == (["return", b"sorry"], 302)


def test_exc_info_is_raised_once_the_response_has_started(server):
    def app(environ, start_response):
        connection(environ)
        start_response("200 OK", TEXT)
        yield b"ab"
        start_response("500 Oops", TEXT, (KeyError, KeyError(), None))

    with pytest.raises(KeyError):
        server.serve(app)
    assert server.events == [b"ab", "return"]


def test_headers_that_the_server_refuses_are_not_committed(server):
    server.start_response = lambda status, headers: {}["bad header"]
    with pytest.raises(KeyError):
        server.serve(responding(list))
    assert server.events == ["return"]


@pytest.mark.parametrize("how", ["close", "close elsewhere", "drop"])
def test_a_client_abort_closes_the_body_and_then_returns_without_commit(server, how):
    def endless():
        try:
            while True:
                yield b"ab"
        finally:
            server.events.append("closed")

    body = server.call(responding(endless))
    if how == "close":
        body.close()
        body.close()
    elif how == "close elsewhere":
        with ThreadPoolExecutor(1) as thread:
            thread.submit(body.close).result()
    else:
        del body
    assert server.events == ["closed", "return"]


def test_the_body_is_closed_once_and_an_error_there_stops_the_commit(server):
    class Body(list):
        def close(self):
            server.events.append("closed")
            raise KeyError

    with pytest.raises(KeyError):
        server.serve(responding(Body))
    assert server.events == ["closed", "return"]


def test_work_after_the_response_may_be_the_first_use(server):
    def app(environ, start_response):
        response = flask.Response("ab")
        response.call_on_close(lambda: connection(environ))
        return response(environ, start_response)

    assert server.serve(app) == [b"ab"]
    server.body.close()
    assert server.events == [b"ab", *DONE]


def test_a_file_on_disk_reaches_the_server_in_its_own_wrapper(server):
    with open(__file__, "rb") as file:
        wrapper = FileWrapper(file)
        assert server.call(responding(lambda: wrapper)) is wrapper
        assert (server.events, file.closed) == (DONE, False)


def test_any_other_wrapped_file_keeps_the_connection_while_it_is_read(server):
    app = responding(lambda: FileWrapper(io.BytesIO(b"abcd"), 2), headers=FOUR_BYTES)
    assert server.serve(app) == [b"ab", *DONE, b"cd"]


def test_a_request_that_uses_no_connection_never_touches_the_pool(server):
    def app(environ, start_response):
        start_response("200 OK", FOUR_BYTES)
        yield from pieces()
        server.events.append("afterwards")

    before = server.pool.metrics().acquires
    assert server.serve(app) == [b"ab", b"cd", "afterwards"]
    assert server.pool.metrics().acquires == before


def in_the_body(environ, start_response):
    start_response("200 OK", TEXT)
    connection(environ)
    yield b"ab"


def wrapping_the_error(environ, start_response):
    try:
        connection(environ)
    except PoolError as error:
        raise RuntimeError from error


def under_flask(view):
    app = flask.Flask(__name__)
    app.get("/")(lambda: view(connection(flask.request.environ)))
    return app


@pytest.mark.parametrize("options", [{}, {"max_waiters": 0}])
@pytest.mark.parametrize("app", [writing, in_the_body, wrapping_the_error, under_flask(str)])
def test_exhaustion_before_the_response_starts_is_a_503(app, options):
    server = Server(**options)
    with server.pool, server.pool.acquire():
        (body,) = server.serve(app, retry_after=timedelta(seconds=2.5))
    assert (server.status, server.headers["Retry-After"]) == (503, "3")
    assert int(server.headers["Content-Length"]) == len(body)


def test_exhaustion_after_the_response_starts_is_raised(server):
    with server.pool.acquire(), pytest.raises(PoolTimeout):
        server.serve(lazy)
    assert server.status == 200


@pytest.mark.parametrize(("status", "retry_after"), [(200, None), (429, None), (503, "1")])
def test_an_applications_own_answer_to_exhaustion_stands(server, status, retry_after):
    app = under_flask(str)
    app.register_error_handler(PoolTimeout, lambda error: ("mine", status))
    with server.pool.acquire():
        assert server.serve(app) == [b"mine"]
    assert (server.status, server.headers.get("Retry-After")) == (status, retry_after)


def test_an_error_that_flask_turns_into_a_500_is_not_committed(server):
    events = server.serve(under_flask(lambda conn: 1 / 0))
    assert (server.status, events[0], len(events)) == (500, "return", 2)


def test_each_of_two_pools_lends_its_own_connection(server):
    inner = Server()

    def app(environ, start_response):
        assert connection(environ) is connection(environ, inner.pool)
        assert connection(environ) is not connection(environ, server.pool)
        return responding(pieces, headers=FOUR_BYTES)(environ, start_response)

    with inner.pool:
        assert server.serve(PoolMiddleware(app, inner.pool)) == [b"ab", *DONE, b"cd"]
    assert inner.events == DONE


def test_there_is_no_connection_outside_a_request(server):
    with pytest.raises(PoolError, match="not passed through"):
        connection({})
    seen = []
    server.serve(lambda environ, start: seen.append(environ) or writing(environ, start))
    with pytest.raises(PoolError, match="has ended"):
        connection(seen[0])


@pytest.mark.parametrize("app", [writing, lazy, responding(pieces)])
def test_both_sides_pass_the_standard_validator(server, app):
    environ = {"QUERY_STRING": ""}
    setup_testing_defaults(environ)
    checked = validator(PoolMiddleware(validator(app), server.pool))
    with closing(checked(environ, server.start_response)) as body:
        assert list(body)[-1] == b"cd"


@pytest.mark.parametrize(
    ("option", "value"),
    [("app", None), ("pool", "db"), ("commit_below", 600), ("retry_after", -1)],
)
def test_a_bad_option_is_named(server, option, value):
    with pytest.raises((TypeError, ValueError), match=f"^{option} "):
        PoolMiddleware(**{"app": lazy, "pool": server.pool, option: value})


# Real servers. Each imports this module and calls `create_app`.


def create_app():
    def configure(conn):
        conn.execute("pragma foreign_keys = on")

    pool = Pool(
        SQLite(os.environ["DATABASE"], configure=configure), max_total=1, acquire_timeout=0.2
    )
    app = flask.Flask(__name__)
    app.wsgi_app = PoolMiddleware(app.wsgi_app, pool)

    @app.before_request
    def write():
        if tag := flask.request.args.get("tag"):
            conn = connection(flask.request.environ)
            conn.execute("insert into t values (?, ?)", (tag, flask.request.args.get("parent")))

    def endless():
        while True:
            yield bytes(4096)
            time.sleep(0.005)

    app.get("/ok", endpoint="ok")(lambda: "ok")
    app.get("/raise", endpoint="raise")(lambda: 1 / 0)
    app.get("/file", endpoint="file")(lambda: flask.send_file(__file__))
    app.get("/stream", endpoint="stream")(lambda: flask.stream_with_context(pieces()))
    app.get("/sized", endpoint="sized")(lambda: (pieces(), FOUR_BYTES))
    app.get("/endless", endpoint="endless")(endless)
    app.get("/out", endpoint="out")(lambda: str((m := pool.metrics()).live - m.idle))
    return app


class Site:
    def __init__(self, port, database):
        self.port, self.database = port, database

    @contextmanager
    def open(self, target):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as client:
            client.request("GET", target)
            with client.getresponse() as response:
                yield response

    def get(self, target):
        with self.open(target) as response:
            return response.status, response.read()

    def has(self, tag):
        with closing(sqlite3.connect(self.database)) as conn:
            return bool(conn.execute("select 1 from t where tag = ?", (tag,)).fetchall())


@pytest.fixture(scope="module", params=["gunicorn", "waitress"])
def site(request, tmp_path_factory):
    database = tmp_path_factory.mktemp("site") / "site.db"
    with closing(sqlite3.connect(database)) as conn:
        parent = "parent references t (tag) deferrable initially deferred"
        conn.execute(f"create table t (tag unique, {parent})")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        if request.param == "gunicorn":
            arguments = ["-m", "gunicorn", "--threads=4", "--no-control-socket"]
            arguments += [
                f"--bind=fd://{fd}",
                "tests.integrations.wsgi.test_middleware:create_app()",
            ]
        else:
            script = "import socket, waitress, tests.integrations.wsgi.test_middleware as site\n"
            script += f"waitress.serve(site.create_app(), sockets=[socket.socket(fileno={fd})])"
            arguments = ["-c", script]
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"DATABASE": str(database)},
            pass_fds=[fd],
        )
    with process:
        try:
            site = Site(port, database)
            eventually(lambda: site.get("/ok?tag=warm")[0] == 200)
            yield site
        finally:
            process.terminate()


@pytest.mark.parametrize("route", ["ok", "file", "stream", "sized"])
def test_a_client_that_has_its_whole_answer_finds_its_write(site, route):
    assert site.get(f"/{route}?tag={route}")[0] == 200
    assert site.has(route)


@pytest.mark.parametrize(("route", "status"), [("raise", 500), ("missing", 404)])
def test_a_client_that_gets_an_error_finds_no_write(site, route, status):
    assert site.get(f"/{route}?tag={route}")[0] == status
    assert not site.has(route)
    assert site.get("/out") == (200, b"0")


def test_a_client_never_takes_a_failed_commit_for_success(site):
    for route in "ok", "file":
        assert site.get(f"/{route}?tag=orphan&parent=nobody")[0] == 500
    for route in "stream", "sized":
        with pytest.raises(http.client.IncompleteRead):
            site.get(f"/{route}?tag=orphan&parent=nobody")
    assert not site.has("orphan")


def test_others_get_503_until_a_client_that_holds_the_connection_goes_away(site):
    with site.open("/endless?tag=aborted"), site.open("/ok?tag=refused") as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    eventually(lambda: site.get("/ok?tag=served")[0] == 200)
    assert [site.has(tag) for tag in ("aborted", "refused", "served")] == [False, False, True]
