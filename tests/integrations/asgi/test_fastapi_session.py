"""The manual's FastAPI app with an `AsyncSession`."""

import pytest

from tests.support.pages import ROOT, snippets
from tests.support.programs import python

pytestmark = pytest.mark.py314t

REQUESTS = """
import asyncio, httpx2

async def main():
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app")
    async with lifespan(app), client:
        await asyncio.gather(*(client.post(f"/items/{n}") for n in range(100)))
        print(engine.pool.shardpool.metrics().created <= 5, engine.pool.checkedout())

asyncio.run(main())
"""


def test_a_hundred_requests_at_once_commit_on_five_connections(db):
    *_, app = snippets(ROOT / "docs" / "sqlalchemy.md")
    done = python("-c", app + REQUESTS, env=db.environment())
    assert (done.stdout, done.stderr) == ("True 0\n", "")
    assert sorted(db.items()) == list(range(100))
