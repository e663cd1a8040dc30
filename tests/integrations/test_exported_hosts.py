"""Exporters follow a host's pool when the host replaces it."""

import pytest
from sqlalchemy import create_engine

from shardpool.integrations.sqlalchemy import ShardPool
from tests.integrations.test_exporters import Prometheus
from tests.support.threads import run_script

pytestmark = pytest.mark.servers


def test_an_engine_is_followed_across_dispose(tmp_path):
    exporter = Prometheus()
    engine = create_engine(f"sqlite:///{tmp_path / 'db'}", poolclass=ShardPool)
    exporter.add(engine)
    [name] = exporter.read(exporter.acquires)
    for close in (False, True):
        engine.dispose(close=close)
        engine.connect().close()
        assert exporter.read(exporter.acquires) == {name: 1}
    engine.dispose()


def test_a_django_alias_is_followed_across_close_pool():
    printed = run_script("""
        import django
        from django.conf import settings
        from django.db import connection
        from shardpool.integrations.prometheus import PoolCollector

        settings.configure(DATABASES={
            "default": {"ENGINE": "shardpool.integrations.django", "NAME": "shop"},
            "plain": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
        })
        django.setup()
        collector = PoolCollector("default", connection)
        for limit in (3, 5):
            connection.close_pool()
            connection.pool.shardpool.resize(max_total=limit, min_total=0)
            [family] = [f for f in collector.collect() if f.name == "shardpool_max_connections"]
            print(*(sample.value for sample in family.samples))
        try:
            collector.add("plain")
        except TypeError as error:
            print(str(error).endswith("not 'plain'"))
    """)
    assert printed.split() == ["3", "5", "True"]
