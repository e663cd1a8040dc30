"""FastAPI on PostgreSQL, with timeouts and other middleware on either side of ours."""

import asyncio
import inspect
import threading
import time
from contextlib import suppress

import pytest
from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from shardpool import AsyncPool, Pool, PoolError
from shardpool.integrations.asgi import PoolMiddleware, connection, release
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.servers import wait_until

pytestmark = pytest.mark.py314t

managers = pytest.mark.parametrize("manager", [Asyncpg, AsyncPsycopg, Psycopg])


class Site:
    """An application on a pool of one. `layers` are its middleware, the innermost first."""

    def __init__(self, db, manager, *layers):
        self.pool = (Pool if manager is Psycopg else AsyncPool)(manager(db.url()), max_total=1)
        self.app, self.statuses = FastAPI(), []
        self.due, self.answered = asyncio.Event(), asyncio.Event()
        for layer in layers:
            layer(self)

    async def get(self, path="/"):
        """Play the server, which gives a disconnect once the response is complete."""
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})

        async def send(message):
            if "status" in message:
                self.statuses.append(message["status"])
            elif not message.get("more_body"):
                incoming.put_nowait({"type": "http.disconnect"})
                self.answered.set()

        scope = {"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}
        await self.app(scope, incoming.get, send)

    def run(self, *paths):
        async def main():
            try:
                async with asyncio.timeout(30):
                    for path in paths or ["/"]:
                        await self.get(path)
            finally:
                closed = self.pool.close(wait=10)
                assert await closed if inspect.isawaitable(closed) else closed

        asyncio.run(main())
        return self.statuses

    async def limited(self, work):
        """A timeout that falls due when the test says so."""
        work, due = asyncio.ensure_future(work), asyncio.ensure_future(self.due.wait())
        await asyncio.wait([work, due], return_when=asyncio.FIRST_COMPLETED)
        self.due.clear()
        due.cancel()
        work.cancel()
        await asyncio.wait([work])
        return Response(status_code=504) if work.cancelled() else work.result()


def ours(site):
    site.app.add_middleware(PoolMiddleware, pool=site.pool)


def http_timeout(site):
    site.app.middleware("http")(lambda request, call_next: site.limited(call_next(request)))


def pure_timeout(site):
    def wrap(app):
        async def call(scope, receive, send):
            if late := await site.limited(app(scope, receive, send)):
                await late(scope, receive, send)

        return call

    site.app.add_middleware(wrap)


def bystander(site):
    site.app.middleware("http")(lambda request, call_next: call_next(request))


async def execute(conn, statement):
    if inspect.iscoroutinefunction(conn.execute):
        return await conn.execute(statement)
    return await asyncio.to_thread(conn.execute, statement)


async def insert(request, n):
    await execute(await connection(request), f"insert into items values ({n})")


def names(layers):
    return "-".join(layer.__name__ for layer in layers)


@pytest.mark.parametrize("manager", [Asyncpg, Psycopg])
@pytest.mark.parametrize(
    "layers",
    [
        (ours, http_timeout),
        (ours, bystander, http_timeout),
        (http_timeout, ours),
        (ours, pure_timeout),
        (pure_timeout, ours),
    ],
    ids=names,
)
def test_a_request_that_has_timed_out_cannot_commit_even_by_itself(db, manager, layers):
    site = Site(db, manager, *layers)

    @site.app.get("/")
    async def slow(request: Request):
        conn = await connection(request)
        await insert(request, 1)
        site.due.set()
        await site.answered.wait()
        await asyncio.to_thread(wait_until, lambda: site.pool.metrics().idle, "the return")
        await execute(conn, "commit")

    assert (site.run(), db.items()) == ([504], [])


@pytest.mark.parametrize(
    "layers", [(ours,), (ours, pure_timeout), (pure_timeout, ours), (ours, http_timeout)], ids=names
)
def test_a_thread_that_outlives_its_request_cannot_write_in_the_next(db, layers):
    site = Site(db, Psycopg, *layers)
    lent_again, tried, errors = threading.Event(), threading.Event(), []

    def late(conn):
        assert lent_again.wait(30)
        try:
            conn.execute("insert into items values (2)")
        except Exception as error:
            errors.append(error)
        tried.set()

    @site.app.get("/")
    async def slow(request: Request):
        await insert(request, 1)
        threading.Thread(target=late, args=[await connection(request)]).start()
        site.due.set()
        work = site.answered.wait()
        return await (site.limited(work) if layers == (ours,) else work)

    @site.app.get("/next")
    async def innocent(request: Request):
        await insert(request, 3)
        lent_again.set()
        await asyncio.to_thread(tried.wait, 30)

    assert (site.run("/", "/next"), db.items(), len(errors)) == ([504, 200], [3], 1)


def test_a_timeout_that_falls_due_while_the_loop_is_blocked_comes_before_the_commit(db):
    site = Site(db, Asyncpg, ours, bystander, http_timeout)

    @site.app.get("/")
    async def blocking(request: Request):
        await insert(request, 1)
        time.sleep(0.5)
        asyncio.get_running_loop().call_soon(site.due.set)

    assert (site.run(), db.items()) == ([504], [])


@managers
@pytest.mark.parametrize("timeout", [http_timeout, pure_timeout])
def test_a_timeout_stops_a_slow_commit(db, manager, timeout):
    db.query(
        "create or replace function slowly() returns trigger language plpgsql "
        "as $$ begin perform pg_sleep(20); return null; end $$; "
        "create constraint trigger slowly after insert on items initially deferred "
        "for each row execute function slowly()"
    )
    site = Site(db, manager, ours, timeout)

    def asleep():
        return db.query("select count(*) from pg_stat_activity where wait_event = 'PgSleep'")[0]

    @site.app.get("/")
    async def write(request: Request):
        await insert(request, 1)
        committing = asyncio.ensure_future(asyncio.to_thread(wait_until, asleep, "the commit"))
        committing.add_done_callback(lambda _: site.due.set())

    assert site.run() == [504]
    wait_until(lambda: not asleep(), "the commit to end")
    assert db.items() == []


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_is_judged_rightly_through_inner_middleware(db, fails):
    site = Site(db, Asyncpg, bystander, bystander, ours)

    @site.app.get("/")
    async def stream(request: Request):
        async def lines():
            await insert(request, 1)
            yield "first\n"
            if fails:
                raise KeyError

        return StreamingResponse(lines())

    with suppress(KeyError):
        site.run()
    assert (site.answered.is_set(), db.items()) == ((False, []) if fails else (True, [1]))


@pytest.mark.parametrize("layers", [(ours,), (bystander, ours)], ids=names)
def test_on_asyncpg_release_the_rest_and_background_work_are_each_a_transaction(db, layers):
    site = Site(db, Asyncpg, *layers)

    async def failing(request):
        await insert(request, 3)
        raise KeyError

    @site.app.get("/")
    async def write(request: Request, tasks: BackgroundTasks):
        await insert(request, 1)
        await release(request)
        assert (db.items(), site.pool.metrics().idle) == ([1], 1)
        await insert(request, 2)
        assert db.items() == [1]
        tasks.add_task(failing, request)

    with pytest.raises(KeyError):
        site.run()
    assert (site.statuses, db.items()) == ([200], [1, 2])


@pytest.mark.parametrize("manager", [Asyncpg, AsyncPsycopg])
def test_a_transaction_block_is_rolled_back_with_its_request(db, manager):
    site = Site(db, manager, ours)

    @site.app.get("/")
    async def refused(request: Request):
        async with (await connection(request)).transaction():
            await insert(request, 1)
        return Response(status_code=409)

    assert (site.run(), db.items()) == ([409], [])


@managers
def test_a_request_that_lost_a_write_fails_and_names_the_cause(db, manager):
    site = Site(db, manager, ours)

    @site.app.get("/{first}")
    async def careless(request: Request, first: int):
        if first:
            await insert(request, first)
        with suppress(Exception):
            await insert(request, "1 / 0")

    with pytest.raises(PoolError, match="DivisionByZero"):
        site.run("/0", "/1")
    assert (site.statuses, db.items()) == ([200, 500], [])
