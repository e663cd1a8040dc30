import asyncio

import procrastinate
import pytest

pytestmark = pytest.mark.apps


def test_a_worker_runs_each_job_once(pools, db):
    connector = procrastinate.PsycopgConnector(
        conninfo=db.url(), min_size=1, max_size=3, pool_factory=pools.AsyncConnectionPool
    )
    app = procrastinate.App(connector=connector)
    done = asyncio.Queue()

    @app.task(name="save")
    async def save(n):
        async with connector.pool.connection() as conn:
            await conn.execute("insert into items values (%s)", [n])
        done.put_nowait(n)

    async def main():
        async with asyncio.timeout(60), app.open_async():
            assert type(connector.pool) is pools.AsyncConnectionPool
            await app.schema_manager.apply_schema_async()
            # It would not poll in time, so the jobs run only if it hears of them by LISTEN.
            working = app.run_worker_async(
                concurrency=4, fetch_job_polling_interval=600, install_signal_handlers=False
            )
            worker = asyncio.create_task(working)
            while not db.query("select 1 from pg_stat_activity where query like 'LISTEN%'"):
                await asyncio.sleep(0.01)
            for n in range(60):
                await save.defer_async(n=n)
            for _ in range(60):
                await done.get()
            worker.cancel()  # It lets the jobs in hand finish.
            await asyncio.wait([worker])

    asyncio.run(main())
    assert db.items() == list(range(60))
    assert db.query("select status::text from procrastinate_jobs") == ["succeeded"] * 60
