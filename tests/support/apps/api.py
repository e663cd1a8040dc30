"""One FastAPI application, on whichever pool `POOL` names: "sync", "async" or "psycopg_pool"."""

import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager
from typing import Annotated, Any

import psycopg_pool
from anyio.to_thread import current_default_thread_limiter
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, WebSocket
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from shardpool import AsyncPool, Pool, PoolError
from shardpool.integrations.asgi import PoolMiddleware, connection
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg

KIND, TIMEOUT = os.environ["POOL"], float(os.environ.get("TIMEOUT", 30))
WRITE = """insert into writes
    select %s, %s, pg_backend_pid(), current_setting('application_name')::int
    from pg_sleep(0.005)"""


def url():
    return f"{os.environ['DATABASE_URL']}&application_name={os.getpid()}"


@asynccontextmanager
async def lifespan(app):
    yield {"began": True}


app = FastAPI(lifespan=lifespan)

if KIND == "psycopg_pool":
    pool = psycopg_pool.ConnectionPool(url(), min_size=5, timeout=TIMEOUT, open=True)

    def database():
        with pool.connection() as conn:
            yield conn

else:
    make, manager = (AsyncPool, AsyncPsycopg) if KIND == "async" else (Pool, Psycopg)
    pool = make(manager(url), max_total=5, acquire_timeout=TIMEOUT)
    app.add_middleware(PoolMiddleware, pool=pool)

    async def database(request: Request):
        return await connection(request.scope)


if KIND == "sync":  # With --preload this leaves an idle connection in the process that forks.
    with pool.acquire() as conn:
        conn.execute("select 1")

Connection = Annotated[Any, Depends(database)]


async def execute(conn, *statement):
    if KIND == "async":
        return await conn.execute(*statement)
    return await run_in_threadpool(conn.execute, *statement)


if KIND == "async":

    @app.post("/write/{n}")
    async def write(n: int, conn: Connection):
        await conn.execute(WRITE, [n, os.getpid()])

else:

    @app.post("/write/{n}")
    def write(n: int, conn: Connection):
        conn.execute(WRITE, [n, os.getpid()])


@app.post("/item/{n}")
async def item(n: int, conn: Connection, tasks: BackgroundTasks, then: str = ""):
    await execute(conn, "insert into items values (%s)", [n])
    if then == "refuse":
        raise HTTPException(409)
    if then == "raise":
        raise RuntimeError
    if then == "background":
        tasks.add_task(execute, conn, "insert into items values (%s)", [n + 1])


@app.get("/stream/{n}")
async def stream(n: int, conn: Connection, endless: bool = False):
    async def lines():
        await execute(conn, "insert into items values (%s)", [n])
        yield "first\n"
        while endless:
            await asyncio.sleep(0.01)
            yield "more\n"

    return StreamingResponse(lines())


@app.websocket("/socket")
async def socket(websocket: WebSocket):
    await websocket.accept()
    try:
        await connection(websocket.scope)
    except PoolError as error:
        await websocket.send_text(str(error))
    await websocket.close()


@app.get("/state")
async def state(request: Request):
    if KIND == "psycopg_pool":
        return {"waiting": current_default_thread_limiter().statistics().tasks_waiting}
    metrics = pool.metrics()
    return {
        "began": request.state.began,
        "gil": sys._is_gil_enabled() if sys.version_info >= (3, 13) else None,
        "leased": metrics.live - metrics.idle,
        "threads": threading.active_count(),
        "waiting": metrics.waiting,
    }


async def plain_item(request):
    await execute(await connection(request), "insert into items values (%s)", [1])
    return PlainTextResponse("written")


# Starlette alone, and wrapped from outside its own error handling.
plain = Starlette(routes=[Route("/item", plain_item, methods=["POST"])])
if KIND != "psycopg_pool":
    plain = PoolMiddleware(plain, pool)
