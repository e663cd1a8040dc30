"""Eight conversations at once, on two connections. A second graph reads what the first saved."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, StateGraph
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from psycopg.rows import dict_row

from tests.support.threads import on_threads

pytestmark = pytest.mark.apps

USERS = range(8)
TURNS = ["a", "b", "c"]
TRANSCRIPT = {"said": ["a", "A", "b", "B", "c", "C"]}


class Conversation(TypedDict):
    said: Annotated[list, operator.add]


def echo(saver):
    graph = StateGraph(Conversation)
    graph.add_node("reply", lambda state: {"said": [state["said"][-1].upper()]})
    return graph.add_edge(START, "reply").compile(checkpointer=saver)


def config(user):
    return {"configurable": {"thread_id": str(user)}}


@pytest.fixture
def options(db):
    kwargs = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    return {"conninfo": db.url(), "kwargs": kwargs, "min_size": 1, "max_size": 2, "open": False}


def test_the_saver_keeps_each_conversation(pools, options):
    def talk(user):
        graph = echo(PostgresSaver(pool))
        for turn in TURNS:
            graph.invoke({"said": [turn]}, config(user))

    with pools.ConnectionPool(**options) as pool:
        PostgresSaver(pool).setup()
        on_threads(len(USERS), talk)
        graph = echo(PostgresSaver(pool))
        assert [graph.get_state(config(user)).values for user in USERS] == [TRANSCRIPT] * 8


def test_the_async_saver_keeps_each_conversation(pools, options):
    async def talk(pool, user):
        graph = echo(AsyncPostgresSaver(pool))
        for turn in TURNS:
            await graph.ainvoke({"said": [turn]}, config(user))

    async def main():
        async with pools.AsyncConnectionPool(**options) as pool:
            await AsyncPostgresSaver(pool).setup()
            await asyncio.gather(*(talk(pool, user) for user in USERS))
            graph = echo(AsyncPostgresSaver(pool))
            return [(await graph.aget_state(config(user))).values for user in USERS]

    assert asyncio.run(main()) == [TRANSCRIPT] * 8


def test_the_store_puts_gets_deletes_and_searches(pools, options):
    def remember(user):
        space = "users", str(user)
        for key in TURNS:
            store.put(space, key, {"user": user})
        store.delete(space, "b")
        assert store.get(space, "a").value == {"user": user}
        return sorted(item.key for item in store.search(("users",), filter={"user": user}))

    with pools.ConnectionPool(**options) as pool:
        store = PostgresStore(pool)
        store.setup()
        assert on_threads(len(USERS), remember) == [["a", "c"]] * 8


def test_the_async_store_puts_gets_deletes_and_searches(pools, options):
    async def remember(store, user):
        space = "users", str(user)
        for key in TURNS:
            await store.aput(space, key, {"user": user})
        await store.adelete(space, "b")
        assert (await store.aget(space, "a")).value == {"user": user}
        return sorted(item.key for item in await store.asearch(("users",), filter={"user": user}))

    async def main():
        async with pools.AsyncConnectionPool(**options) as pool:
            store = AsyncPostgresStore(pool)
            await store.setup()
            return await asyncio.gather(*(remember(store, user) for user in USERS))

    assert asyncio.run(main()) == [["a", "c"]] * 8
