"""The corners of PEP 3333: late errors, empty pieces, HEAD and bodies that do not end."""

import io
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from wsgiref.handlers import SimpleHandler
from wsgiref.util import setup_testing_defaults

import pytest

from shardpool import Pool, PoolError
from shardpool.integrations.wsgi import PoolMiddleware, connection
from tests.integrations.wsgi.test_middleware import (
    DONE,
    FOUR_BYTES,
    SHAPES,
    TEXT,
    CommitFailed,
    Recorder,
    Server,
    responding,
)

ERROR = (KeyError, KeyError(), None)


@pytest.fixture
def server():
    server = Server()
    yield server
    assert server.pool.close(wait=10), "a lease is still out"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_commit_that_would_save_nothing_raises_with_the_response_incomplete(server, shape):
    app, expected = SHAPES[shape]
    server.manager.can_commit = lambda conn: False
    with pytest.raises(PoolError, match="not committed"):
        server.serve(app)
    assert server.events == [*expected[: expected.index("commit")], "return"]


def test_an_error_page_is_sent_although_its_commit_saves_nothing(server):
    server.manager.can_commit = lambda conn: False
    assert server.serve(responding(lambda: [b"no"], "409 Conflict"), commit_below=500)[-1] == b"no"


def test_a_thread_bound_connection_is_no_success_on_another_thread():
    manager = Recorder()
    manager.thread_bound = True
    with Pool(manager) as pool, ThreadPoolExecutor(1) as thread:
        body = PoolMiddleware(SHAPES["stream"][0], pool)({}, lambda *args: None)
        with pytest.raises(PoolError, match="another thread"):
            thread.submit(list, body).result()
    assert "commit" not in manager.events


@pytest.mark.parametrize("headers", [TEXT, FOUR_BYTES])
def test_an_application_that_swallows_its_late_error_cannot_finish(server, headers):
    def app(environ, start_response):
        connection(environ)
        start_response("200 OK", headers)
        yield b"ab"
        with pytest.raises(KeyError):
            start_response("500 Oops", TEXT, ERROR)
        yield b"cd"

    with pytest.raises(PoolError, match="not committed"):
        server.serve(app)
    assert server.events == ([b"ab", b"cd", "return"] if headers is TEXT else [b"ab", "return"])


@pytest.mark.parametrize("leased", [False, True])
def test_exc_info_with_a_success_is_an_error_if_there_is_work_to_lose(server, leased):
    def app(environ, start_response):
        if leased:
            connection(environ)
        start_response("200 OK", TEXT, ERROR)
        return [b"ab"]

    if leased:
        with pytest.raises(PoolError, match="not committed"):
            server.serve(app)
    else:
        server.serve(app)
    assert server.events == (["return"] if leased else [b"ab"])


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [
        ("HEAD", "200 OK", TEXT),
        ("HEAD", "200 OK", FOUR_BYTES),
        ("PUT", "204 No Content", []),
        ("GET", "304 Not Modified", []),
        ("PUT", "200 OK", [("Content-Length", "0")]),
    ],
)
def test_headers_that_are_the_whole_response_wait_for_a_later_lease(
    server, method, status, headers, written
):
    def app(environ, start_response):
        write = start_response(status, headers)
        if written:
            write(b"")
        else:
            yield b""
        connection(environ)

    server.manager.commits_fail = True
    with pytest.raises(CommitFailed):
        server.serve(app, method)
    assert server.events == ["return"]


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize(
    ("method", "headers", "piece", "sent"),
    [
        ("HEAD", TEXT, b"ab", b""),
        ("HEAD", TEXT, b"", b""),
        ("HEAD", FOUR_BYTES, b"ab", b""),
        ("GET", FOUR_BYTES, b"ab", b"abab"),
        ("GET", [("Content-Length", "0")], b"ab", b""),
    ],
)
def test_an_endless_body_that_nobody_wants_is_stopped(
    server, method, headers, piece, sent, written
):
    def app(environ, start_response):
        connection(environ)
        write = start_response("200 OK", headers)
        try:
            for _ in range(1000):
                write(piece) if written else (yield piece)
            pytest.fail("the body was read on and on")
        finally:
            server.events.append("closed")

    events = server.serve(app, method)
    assert [event for event in events if isinstance(event, str)] == ["closed", *DONE]
    assert b"".join(event for event in events if isinstance(event, bytes)) == sent


def test_head_reads_a_body_of_known_length_to_its_end(server):
    def body():
        yield from itertools.repeat(b"a", 100)
        server.events.append("ended")

    app = responding(body, headers=[("Content-Length", "100")])
    assert server.serve(app, "HEAD") == ["ended", *DONE]


def test_a_client_that_leaves_while_the_last_piece_is_held_gets_no_commit(server):
    body = server.call(responding(lambda: iter([b"ab", b"cd", b"", b""]), headers=FOUR_BYTES))
    assert [next(body), next(body)] == [b"ab", b""]
    body.close()
    assert server.events == ["return"]


def error_after(piece):
    def app(environ, start_response):
        environ.get("borrow", id)(environ)
        start_response("200 OK", list(TEXT))
        yield piece
        try:
            raise KeyError
        except KeyError:
            start_response("500 Oops", list(TEXT), sys.exc_info())
        yield b"sorry"

    return app


def under_wsgiref(app, **environ):
    """This server sends the headers at an empty piece."""
    setup_testing_defaults(environ)
    output = io.BytesIO()
    SimpleHandler(io.BytesIO(), output, io.StringIO(), environ).run(app)
    head, _, body = output.getvalue().partition(b"\r\n\r\n")
    return head.split()[1], body


def under_a_patient_server(app, **environ):
    """This one waits for a byte, as PEP 3333 asks."""
    statuses, sent = [], []

    def start_response(status, headers, exc_info=None):
        if any(sent):
            raise exc_info[1]
        statuses.append(status)

    try:
        for piece in app(environ, start_response):
            sent.append(piece)
    except KeyError:
        sent.append("cut")
    return statuses, sent


@pytest.mark.parametrize("serve", [under_wsgiref, under_a_patient_server])
@pytest.mark.parametrize("piece", [b"", b"ab"])
def test_a_late_error_gives_what_it_gives_without_the_middleware(server, serve, piece):
    app = error_after(piece)
    assert serve(PoolMiddleware(app, server.pool), borrow=connection) == serve(app)
    assert server.events == ["return"]


@pytest.mark.parametrize(
    ("headers", "make_body"),
    [
        (TEXT, lambda: [b"abcd"]),
        (FOUR_BYTES, lambda: iter([b"abcd"])),
        (TEXT, lambda: iter([b""])),
        (TEXT, lambda: io.FileIO(__file__)),
    ],
)
def test_a_failed_commit_takes_back_a_status_that_uwsgi_would_send(server, headers, make_body):
    statuses = []
    server.manager.commits_fail = True
    app = PoolMiddleware(responding(make_body, headers=headers), server.pool)
    with pytest.raises(CommitFailed):
        assert not any(app({}, lambda status, *rest: statuses.append(status[:3])))
    assert statuses == ["200", "500"]
