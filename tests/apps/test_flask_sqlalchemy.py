import pytest

from tests.support.threads import on_threads

pytestmark = [
    pytest.mark.apps,
    pytest.mark.parametrize("pool", ["usual", "shardpool", "lazy_begin"]),
]

TABLES = "select tablename from pg_tables where schemaname = 'public' order by 1"


@pytest.fixture
def alembic(project):
    """Alembic's commands, on the application's engine, with a first revision already written."""

    def alembic(*arguments):
        project.python("-m", "flask", "--app", "flask_app", "db", *arguments)

    alembic("init")
    alembic("migrate")  # It adds `note`, and drops `items`, which has no model.
    return alembic


def test_the_migrated_application_serves_requests(project, pool, alembic, db):
    alembic("upgrade")
    assert db.query(TABLES) == ["alembic_version", "note"]

    def visit(thread):
        for text in (f"{thread}-{number}" for number in range(10)):
            status, key = fetch(f"/notes/{text}", "POST")
            assert status == 201
            assert fetch(f"/notes/{text}", "POST") == (409, "taken")
            assert fetch(f"/notes/{key}") == (200, text)

    with project.serving("flask_app:app") as fetch:
        assert fetch("/pool") == (200, "QueuePool" if pool == "usual" else "ShardPool")
        on_threads(8, visit)
        assert 1 <= len(db.sessions()) <= 2
    assert db.query("select count(*) from note") == [80]


def test_a_migration_that_fails_halfway_is_undone(alembic, db):
    db.query("create view in_the_way as select * from items")
    with pytest.raises(RuntimeError, match="cannot drop table items"):
        alembic("upgrade")
    assert db.query(TABLES) == ["alembic_version", "items"]
