"""A FastAPI endpoint with one query, on the pool that `POOL` names, of `SIZE` connections."""

import os
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse
from psycopg_pool import AsyncConnectionPool

from shardpool import AsyncPool
from shardpool.integrations.asgi import PoolMiddleware, connection
from shardpool.managers.psycopg import AsyncPsycopg

URL, SIZE = os.environ["DATABASE_URL"], int(os.environ["SIZE"])


@asynccontextmanager
async def lifespan(app):
    async with pool:
        yield


app = FastAPI(lifespan=lifespan)

if os.environ["POOL"] == "shardpool":
    pool = AsyncPool(AsyncPsycopg(URL), max_total=SIZE)
    app.add_middleware(PoolMiddleware, pool=pool)

    async def database(request: Request):
        return await connection(request.scope)

else:
    pool = AsyncConnectionPool(URL, min_size=SIZE, open=False)

    async def database():
        async with pool.connection() as conn:
            yield conn


# With this scope, psycopg_pool too commits before the response is sent.
@app.get("/")
async def view(conn: Annotated[Any, Depends(database, scope="function")]):
    cursor = await conn.execute("select 'answer'")
    return PlainTextResponse((await cursor.fetchone())[0])
