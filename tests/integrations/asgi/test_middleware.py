"""The ASGI middleware on both kinds of pool, with the test as its server."""

import asyncio
import contextvars
import inspect
import threading

import pytest

from shardpool import Pool, PoolError, PoolTimeout
from shardpool.adapters import TaskLease
from shardpool.integrations.asgi import PoolMiddleware, connection, release
from tests.support.backend import CHECKS, Backend, Fault, Gate, make_manager
from tests.support.threads import PATIENCE, eventually

pytestmark = pytest.mark.kinds("threads", "hooked-threads", "loops", "bound-loops")


def start(status=200, **headers):
    pairs = [(name.replace("_", "-").encode(), b"%s" % value) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": pairs}


def body(content=b"", *, more=False):
    return {"type": "http.response.body", "body": content, "more_body": more}


def script(*steps):
    """An application that sends each message, and calls each function with the scope."""

    async def app(scope, receive, send):
        scope["receive"] = receive
        for step in steps:
            if isinstance(step, dict):
                await send(step)
            elif isinstance(step, BaseException):
                raise step
            elif inspect.isawaitable(result := step(scope)):
                await result

    return app


class Request:
    """`sent` has each status or piece that the server got, with the commits made by then."""

    def __init__(self, rig, actor, app, method="GET", **options):
        self.sent, self.headers, self._backend = [], {}, rig.backend
        self.scope = {"type": "http", "method": method}
        self.scope["incoming"] = self._incoming = asyncio.Queue()
        middleware = PoolMiddleware(app, rig.pool, **options)
        self.future = actor.start(middleware, self.scope, self._incoming.get, self._send)

    def done(self):
        self.future.result(PATIENCE)
        return self.sent

    async def _send(self, message):
        self.headers.update(message.get("headers", ()))
        what = message.get("status") or message.get("body", message.get("path"))
        self.sent.append((what, self._backend.calls["commit"] - self._backend.running["commit"]))


@pytest.fixture
def serve(rig):
    """Starts a request on one loop. The pool has one connection."""
    rig.start(0, hooks=CHECKS, max_total=1, acquire_timeout=PATIENCE)
    rig.backend.vouches = True
    loop = rig.actor(awaiting=True)

    def serve(*steps, **options):
        return Request(rig, loop, script(*steps), **options)

    serve.loop = loop
    yield serve
    rig.expect(leaked=0, pending=0)
    eventually(lambda: (metrics := rig.pool.metrics()).live == metrics.idle)


def paused():
    """A step that waits, and the gate that ends its wait."""
    gate = Gate()
    return lambda scope: gate.wait(), gate


def test_a_request_that_never_asks_does_not_touch_the_pool(rig, serve):
    assert serve(start(), body(b"hi")).done() == [(200, 0), (b"hi", 0)]
    assert not rig.backend.calls


@pytest.mark.parametrize(
    ("steps", "sent"),
    [
        ([start(), body(b"hi")], [(200, 1), (b"hi", 1)]),
        ([start(), body(b"h", more=True), body(b"i")], [(200, 0), (b"h", 0), (b"i", 1)]),
        (
            [start(content_length=b"2"), body(b"hi", more=True), body(more=True), body()],
            [(200, 1), (b"hi", 1), (b"", 1)],
        ),
        ([start(204), body(more=True), body()], [(204, 1), (b"", 1)]),
        ([start(), {"type": "http.response.pathsend", "path": "f"}], [(200, 1), ("f", 1)]),
        ([start(content_type=b"text/event-stream"), body()], [(200, 0), (b"", 1)]),
    ],
)
def test_what_completes_the_response_comes_after_the_commit(serve, steps, sent):
    assert serve(connection, *steps).done() == sent


def test_a_stream_may_be_the_first_to_ask(serve):
    assert serve(start(), connection, body(b"hi")).done() == [(200, 1), (b"hi", 1)]


def test_an_endless_answer_to_head_is_committed_at_its_first_bytes(serve):
    wait, gate = paused()
    request = serve(connection, start(), body(b"x", more=True), wait, method="HEAD")
    gate.reached()
    assert request.sent == [(200, 1), (b"x", 1)]
    gate.open()
    request.done()


@pytest.mark.parametrize(
    ("status", "options", "commits"), [(404, {}, 0), (404, {"commit_below": 500}, 1), (303, {}, 1)]
)
def test_the_status_decides(rig, serve, status, options, commits):
    assert serve(connection, start(status), body(), **options).done()[0] == (status, commits)
    assert (bool(rig.backend.calls["commit"]), rig.backend.calls["reset"]) == (bool(commits), 1)


@pytest.mark.parametrize(
    "before", [[], [start()], [start(content_length=b"1"), body(b"x", more=True)]]
)
def test_an_error_rolls_back_and_reaches_the_server(rig, serve, before):
    request = serve(connection, *before, Fault())
    with pytest.raises(Fault):
        request.done()
    assert (request.sent, rig.backend.calls["commit"]) == ([], 0)


def test_a_task_lease_does_not_commit_over_an_open_operation(rig, serve):
    async def commit(scope):
        held = await TaskLease.acquire(rig.pool)
        held.lease.begin_op()
        with pytest.raises(PoolError, match="still open") as caught:
            await held.commit()
        await held.end(caught.value)

    serve(commit).done()
    assert rig.backend.calls["commit"] == 0


@pytest.mark.parametrize("swallows", [False, True])
def test_a_failed_commit_shows_the_client_no_success(rig, serve, swallows):
    async def app(scope, receive, send):
        await connection(scope)
        for message in start(), body(), body():
            try:
                await send(message)
            except Fault:
                if not swallows:
                    raise

    rig.backend.fail("commit")
    request = Request(rig, serve.loop, app)
    with pytest.raises(Fault):
        request.done()
    assert (request.sent, rig.backend.calls["commit"]) == ([], 1)


def test_a_transaction_that_cannot_be_committed_is_an_error(rig, serve):
    rig.pool._runner.hooks.manager.can_commit = lambda conn: False
    request = serve(connection, start(), body())
    with pytest.raises(PoolError, match="not committed"):
        request.done()
    assert request.sent == []


def hear(scope):
    return scope["receive"]()


async def hang_up(scope):
    scope["incoming"].put_nowait({"type": "http.disconnect"})
    await asyncio.sleep(0)


@pytest.mark.parametrize("rest", [[], [body()]])
def test_a_hang_up_rolls_a_stream_back(rig, serve, rest):
    steps = connection, start(), body(b"h", more=True), hang_up, hear
    assert serve(*steps, *rest).done() == [(200, 0), (b"h", 0)]
    assert not rig.backend.calls["commit"]


@pytest.mark.parametrize(
    "steps", [[connection, hang_up], [hang_up, hear, connection], [connection, hang_up, release]]
)
def test_a_request_that_nobody_waits_for_is_rolled_back_and_goes_no_further(
    rig, serve, steps, caplog
):
    background = []
    assert serve(*steps, start(), body(), background.append).done() == [(499, 0), (b"", 0)]
    assert (background, rig.backend.calls["commit"]) == ([], 0)
    assert "Rolled back" in caplog.text


def test_a_hang_up_after_the_answer_does_not_undo_background_work(rig, serve):
    serve(connection, start(), body(), hang_up, hear, connection).done()
    assert rig.backend.calls["commit"] == 2


def test_the_application_gets_its_body_in_order_and_little_is_read_ahead(serve):
    pieces = [{"type": "http.request", "body": n, "more_body": n < 99} for n in range(100)]

    async def upload(scope):
        for piece in pieces:
            scope["incoming"].put_nowait(piece)
        await connection(scope)
        await asyncio.sleep(0)
        assert 50 < scope["incoming"].qsize() < 100
        assert [await scope["receive"]() for _ in pieces] == pieces

    serve(upload, start(), body()).done()


def test_release_commits_and_lets_another_request_have_the_connection(rig, serve):
    wait, gate = paused()
    slow = serve(release, connection, release, release, wait, connection, start(409), body())
    gate.reached()
    commits = rig.backend.calls["commit"]
    assert commits
    serve(connection, start(400), body()).done()
    gate.open()
    assert slow.done()[0] == (409, commits)
    rig.expect(acquires=3)


def test_a_release_whose_commit_fails_raises_and_returns_the_connection(rig, serve):
    async def fails(scope):
        with pytest.raises(Fault):
            await release(scope)
        assert rig.pool.metrics().idle == 1

    rig.backend.fail("commit")
    serve(connection, fails, start(409), body()).done()


@pytest.mark.parametrize(("ending", "commits"), [(id, 2), (Fault(), 1)])
def test_background_work_keeps_the_connection_and_has_its_own_commit(rig, serve, ending, commits):
    wait, gate = paused()
    request = serve(connection, start(), body(), wait, ending)
    gate.reached()
    assert (request.sent, rig.pool.metrics().idle) == ([(200, 1), (b"", 1)], 0)
    gate.open()
    request.future.exception(PATIENCE)
    assert rig.backend.calls["commit"] == commits


def test_tasks_that_ask_at_once_share_one_connection(rig, serve):
    async def ask_twice(scope):
        first, second = await asyncio.gather(connection(scope), connection(scope))
        assert first is second

    serve(ask_twice, start(), body()).done()
    rig.expect(acquires=1)


def test_a_task_that_outlives_its_request_gets_no_connection(rig, serve):
    gate, tasks = rig.backend.hang("connect"), []

    async def leave_a_task(scope):
        tasks.append(asyncio.create_task(connection(scope)))
        await asyncio.to_thread(gate.reached)

    request = serve(leave_a_task, start(), body())
    request.done()
    gate.open()
    for late in (lambda: tasks[0], lambda: connection(request.scope)):
        with pytest.raises(PoolError, match="has ended"):
            serve.loop.do(late)


async def swallowing(scope):
    with pytest.raises(PoolTimeout):
        await connection(scope)


async def in_a_group(scope):
    async with asyncio.TaskGroup() as group:
        group.create_task(connection(scope))


@pytest.mark.parametrize(
    ("steps", "status", "retry_after"),
    [
        ([connection], 503, b"3"),
        ([in_a_group], 503, b"3"),
        ([start(), connection], 503, b"3"),
        ([swallowing, start(500), body(b"bug"), PoolTimeout("again")], 503, b"3"),
        ([swallowing, start(503), body()], 503, b"3"),
        ([swallowing, start(503, retry_after=b"9"), body()], 503, b"9"),
        ([swallowing, start(200), body()], 200, None),
    ],
)
def test_exhaustion(rig, steps, status, retry_after):
    holder = rig.start(max_total=1, acquire_timeout=0.01)
    lease = holder.acquire(PATIENCE)
    request = Request(rig, rig.actor(awaiting=True), script(*steps), retry_after=2.5)
    assert [what for what, _ in request.done() if isinstance(what, int)] == [status]
    assert request.headers.get(b"retry-after") == retry_after
    holder.release(lease)


def test_waiting_requests_hold_no_thread_and_are_served_in_turn(rig, serve):
    wait, gate = paused()
    first, order = serve(connection, wait, start(), body()), []
    gate.reached()
    threads = threading.active_count()
    rest = [
        serve(connection, lambda scope, n=n: order.append(n), start(), body()) for n in range(50)
    ]
    rig.expect(waiting=50)
    assert threading.active_count() <= threads
    gate.open()
    for request in first, *rest:
        request.done()
    assert order == list(range(50))


@pytest.mark.parametrize("hook", ["connect", *CHECKS])
def test_no_call_blocks_the_loop_and_a_cancellation_in_one_loses_nothing(rig, serve, hook):
    """The backend notes it if a connection is closed while a call on it is still running."""
    if hook != "connect":
        serve(connection, start(), body()).done()
    gate = rig.backend.hang(hook)
    request = serve(connection, start(), body())
    gate.reached()
    request.future.interrupt()
    eventually(request.future.cancelled)
    gate.open()
    assert serve(connection, start(), body()).done()[0][0] == 200


@pytest.mark.kinds("threads", "hooked-threads")
def test_a_cancelled_request_keeps_its_connection_until_its_thread_has_finished(rig, serve):
    """A driver may crash the process if a connection is closed under a running command."""
    gate, closed = Gate(), []

    def endpoint(conn):
        gate.block()
        closed.append(conn.closed)

    async def in_a_thread(scope):
        await asyncio.to_thread(endpoint, await connection(scope))

    request = serve(in_a_thread, start(), body())
    gate.reached()
    request.future.interrupt()
    eventually(request.future.cancelled)
    later = serve(connection, start(400), body())
    rig.expect(waiting=1)
    gate.open()
    later.done()
    assert (closed, request.sent, rig.backend.calls["commit"]) == ([False], [], 0)


def test_nothing_is_sent_for_a_request_that_was_cancelled_in_its_commit(rig, serve):
    gate = rig.backend.hang("commit")
    request = serve(connection, start(), body())
    gate.reached()
    request.future.interrupt()
    eventually(request.future.cancelled)
    gate.open()
    serve(connection, start(), body()).done()
    assert request.sent == []


def test_outer_middleware_sees_the_context_that_the_application_left(rig, serve):
    user = contextvars.ContextVar("user")

    async def outer():
        app = PoolMiddleware(script(lambda scope: user.set("ada")), rig.pool)
        await app({"type": "http", "method": "GET"}, None, None)
        return user.get()

    assert serve.loop.do(outer) == "ada"


def test_a_cancelled_waiter_leaves_the_queue(rig, serve):
    wait, gate = paused()
    holder = serve(connection, wait, start(), body())
    gate.reached()
    waiter = serve(connection)
    rig.expect(waiting=1)
    waiter.future.interrupt()
    rig.expect(waiting=0)
    gate.open()
    holder.done()


@pytest.mark.kinds("loops", "bound-loops")
def test_a_cancelled_request_has_its_connection_closed(rig, serve):
    wait, gate = paused()
    holder = serve(connection, wait)
    gate.reached()
    waiter = serve(connection)
    rig.expect(waiting=1)
    for request in waiter, holder:
        request.future.interrupt()
    rig.expect(poisoned=1, closed=1)


def test_a_connection_that_fails_its_check_is_replaced(rig, serve):
    serve(connection, start(), body()).done()
    rig.backend.fail("recycle")
    serve(connection, start(), body()).done()
    rig.expect(recycle_failures=1, created=2)


@pytest.mark.kinds("hooked-threads", "threads")
def test_requests_and_threads_pass_one_connection_between_them(rig, serve):
    thread = rig.actor()
    lease = thread.acquire()
    request = serve(connection, start(), body())
    rig.expect(waiting=1)
    thread.release(lease)
    request.done()
    thread.use()
    rig.expect(created=1, acquires=3)


def test_the_commit_sees_the_requests_context_and_not_the_main_thread():
    request_id, seen = contextvars.ContextVar("request_id"), []
    manager = make_manager(Backend())
    manager.commit = lambda conn: seen.append((request_id.get(), threading.current_thread()))

    async def ignore(message):
        pass

    with Pool(manager) as pool:
        app = script(lambda scope: request_id.set(7), connection, start(), body())
        asyncio.run(PoolMiddleware(app, pool)({"type": "http", "method": "GET"}, None, ignore))
    assert {value for value, _ in seen} == {7}
    assert threading.main_thread() not in {thread for _, thread in seen}


@pytest.mark.kinds("threads")
def test_nested_middleware_lend_from_their_own_pools(rig, serve):
    async def ask_each(scope):
        assert await connection(scope) is await connection(scope, inner)
        assert await connection(scope, rig.pool) in rig.backend.conns

    with Pool(make_manager(Backend())) as inner:
        app = PoolMiddleware(script(ask_each, start(), body()), inner)
        assert Request(rig, serve.loop, app).done() == [(200, 1), (b"", 1)]


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
def test_what_is_not_a_request_passes_through_and_is_lent_nothing(kind):
    with Pool(make_manager(Backend())) as pool:
        with pytest.raises(PoolError, match=rf"a {kind} .* pool\.acquire"):
            asyncio.run(PoolMiddleware(script(connection), pool)({"type": kind}, None, None))


def test_mistakes_are_named():
    with pytest.raises(PoolError, match="has not passed through"):
        asyncio.run(connection({"type": "http"}))
    with pytest.raises(TypeError, match="scope"):
        asyncio.run(connection(None))
    with pytest.raises(TypeError, match="Pool or AsyncPool"):
        PoolMiddleware(script(), "postgresql://")
    with Pool(make_manager(Backend(), thread_bound=True)) as pool:
        with pytest.raises(ValueError, match="thread_bound"):
            PoolMiddleware(script(), pool)
