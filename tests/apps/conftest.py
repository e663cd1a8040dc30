"""Other people's projects, each run on its usual pool and on ours, with the same assertions."""

import pytest

from tests.apps.project import Project


@pytest.fixture(params=["usual", "shardpool"])
def pool(request):
    return request.param


@pytest.fixture
def pools(pool):
    """psycopg_pool, or the stand-in for it."""
    if pool == "usual":
        import psycopg_pool
    else:
        from shardpool.integrations import psycopg_pool
    return psycopg_pool


@pytest.fixture
def project(pool, db, tmp_path):
    return Project(tmp_path / "project", POOL=pool, **db.environment())
