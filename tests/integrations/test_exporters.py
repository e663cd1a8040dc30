"""Both exporters, read back through the real libraries."""

import asyncio
import gc
import json
import re
import subprocess
import sys
import weakref
from dataclasses import asdict, fields

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest, parser
from prometheus_client.openmetrics import exposition as open_exposition
from prometheus_client.openmetrics import parser as open_parser

from shardpool import (
    AsyncPool,
    Budget,
    KeyedPool,
    Metrics,
    Pool,
    PoolTimeout,
    Reservoir,
    ThreadPool,
    ThreadPoolMetrics,
    TooManyWaiters,
)
from shardpool.integrations.opentelemetry import instrument
from shardpool.integrations.prometheus import PoolCollector
from tests.support.pages import ROOT
from tests.support.threads import collected, eventually, run_script
from tests.support.workloads import crowd, manager, queue_once, threads, use


class Prometheus:
    acquires, cap = "shardpool_acquires_total", "shardpool_max_connections"
    waits, backend = "shardpool_waits_total", "shardpool_backend"
    rejected, budget = "shardpool_rejected_total", "shardpool_budget_limit"
    buckets, waited = "shardpool_wait_seconds_bucket", "shardpool_wait_seconds_sum"

    def of_thread_pools(self):
        samples = [s for f in self.families() if "threadpool" in f.name for s in f.samples]
        figure = re.compile("shardpool_threadpool_(.*?)(_total)?$")
        return unique(((s.labels["pool"], figure.match(s.name)[1]), s.value) for s in samples)

    def __init__(self):
        self.registry, collector = CollectorRegistry(), PoolCollector()
        self.registry.register(collector)
        self.add = collector.add

    def families(self):
        return parser.text_string_to_metric_families(generate_latest(self.registry).decode())

    def read(self, name):
        samples = [s for family in self.families() for s in family.samples if s.name == name]
        return unique((series(s.labels, "pool"), s.value) for s in samples)


class OpenMetrics(Prometheus):
    def families(self):
        text = open_exposition.generate_latest(self.registry).decode()
        return open_parser.text_string_to_metric_families(text)


class OpenTelemetry:
    acquires, cap = "shardpool.acquires", "db.client.connection.limit"
    waits, backend = "shardpool.waits", "shardpool.backend"
    rejected, budget = "shardpool.rejected", "shardpool.budget.limit"
    buckets, waited = "shardpool.wait_time.bucket", "shardpool.wait_time.sum"

    def of_thread_pools(self):
        return unique(
            ((point.attributes["shardpool.threadpool.name"], name.split(".")[-1]), point.value)
            for name, metric in self.metrics().items()
            if name.startswith("shardpool.threadpool.")
            for point in metric.data.data_points
        )

    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def add(self, pool):
        instrument(pool, meter_provider=self.provider)

    def metrics(self):
        if (data := self.reader.get_metrics_data()) is None:
            return {}
        return {m.name: m for m in data.resource_metrics[0].scope_metrics[0].metrics}

    def read(self, name):
        metric = self.metrics().get(name)
        points = metric.data.data_points if metric else []
        pool = "db.client.connection.pool.name"
        return unique((series(point.attributes, pool), point.value) for point in points)


def series(labels, pool):
    """The value of the one label besides the pool's, or else the pool's name."""
    others = ("le", "limit", "state", "db.client.connection.state")
    return next((labels[other] for other in others if other in labels), labels[pool])


def unique(pairs):
    pairs = list(pairs)
    assert len(dict(pairs)) == len(pairs), "a series appears twice"
    return dict(pairs)


@pytest.fixture(params=[Prometheus, OpenMetrics, OpenTelemetry])
def exporter(request):
    return request.param()


def test_both_kinds_of_pool_are_read_at_each_scrape(exporter):
    async def main():
        async with AsyncPool(manager(awaiting=True), name="async") as second:
            exporter.add(second)
            assert exporter.read(exporter.acquires) == {"sync": 0, "async": 0}
            use(first, 2)
            await crowd(second, 3)
            assert exporter.read(exporter.acquires) == {"sync": 2, "async": 3}
            assert exporter.read(exporter.cap) == {"sync": 7}

    with Pool(manager(), name="sync", max_total=7) as first:
        exporter.add(first)
        asyncio.run(main())


def test_every_figure_of_a_thread_pool_is_published_apart_from_a_pool_of_its_name(exporter):
    with Pool(manager(), name="jobs") as pool, ThreadPool(3, "jobs") as workers:
        exporter.add(pool)
        exporter.add(workers)
        assert list(workers.map(abs, range(4))) == [0, 1, 2, 3]
        assert workers.submit(int, "x").exception()
    figures = asdict(ThreadPoolMetrics(max_workers=3, submitted=5, completed=4, failed=1))
    assert exporter.of_thread_pools() == {("jobs", name): value for name, value in figures.items()}
    assert exporter.read(exporter.acquires) == {"jobs": 0}
    ref = weakref.ref(workers)
    del workers
    eventually(lambda: collected(ref))
    assert exporter.of_thread_pools() == {}


def test_waits_by_limit_and_by_length(exporter):
    with Pool(manager(), name="db", max_total=1, acquire_timeout=None) as pool:
        exporter.add(pool)
        with threads(1) as [other]:
            for seconds in (1.1, 1.1, 11, 100):
                queue_once(pool, other, seconds)
        assert exporter.read(exporter.waits) == {
            "max_size": 0, "max_total": 4, "max_connecting": 0, "budget": 0, "backend": 0,
        }  # fmt: skip
        buckets = exporter.read(exporter.buckets)
        assert len(buckets) == len(Metrics.WAIT_BOUNDS)
        assert [buckets[bound] for bound in ("1.0", "10.0", "30.0", "+Inf")] == [0, 2, 3, 4]
        assert exporter.read(exporter.waited) == {"db": pytest.approx(pool.metrics().wait_seconds)}


@pytest.mark.kinds("threads")
def test_a_full_backend_and_the_callers_turned_away(exporter, rig):
    a, b = rig.start(2, name="db", max_waiters=1)
    exporter.add(rig.pool)
    assert exporter.read(exporter.backend) == {"healthy": 1, "failing": 0, "full": 0}
    rig.backend.admits = 0
    waiting = a.start_acquire()
    rig.expect(waits_at_backend=1)
    eventually(lambda: type(b.start_acquire(0.01).exception()) is TooManyWaiters)
    assert exporter.read(exporter.backend) == {"healthy": 0, "failing": 0, "full": 1}
    assert exporter.read(exporter.rejected) == {"db": 1}
    assert exporter.read(exporter.waits)["backend"] >= 1
    rig.backend.admits = None
    a.release(waiting.result())


@pytest.mark.parametrize(
    "name", ['say "hi"', "C:\\new\\", "two\nlines", "a,b={c} 1", " 007 ", "база 🐘", "%s"]
)
def test_awkward_names_arrive_unchanged(exporter, name):
    with Pool(manager(), name=name) as pool:
        exporter.add(pool)
        assert exporter.read(exporter.acquires) == {name: 0}


def test_a_name_that_is_not_valid_unicode_is_escaped(exporter):
    with Pool(manager(), name="caf\udce9") as pool:
        exporter.add(pool)
        assert exporter.read(exporter.acquires) == {"caf\\udce9": 0}


def test_pools_of_one_name_stay_apart_and_a_closed_one_gives_way(exporter):
    first, second, third = (Pool(manager(), name="db") for _ in range(3))
    with second, third:
        with first:
            for pool in (first, second, first):
                exporter.add(pool)
                use(pool)
            assert exporter.read(exporter.acquires) == {"db": 2, "db#2": 1}
        exporter.add(third)
        assert exporter.read(exporter.acquires) == {"db": 0, "db#2": 1}


def test_a_dropped_pool_is_freed_and_leaves_the_export(exporter):
    pool = Pool(manager(), name="db")
    exporter.add(pool)
    use(pool)
    assert exporter.read(exporter.acquires) == {"db": 1}
    reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None
    assert exporter.read(exporter.acquires) == {}


def test_each_pool_of_a_keyed_pool_is_published_once_it_exists(exporter):
    with KeyedPool(lambda key: Pool(manager(), name="tenant")) as pools:
        exporter.add(pools)
        for key in "abb":
            pools.acquire(key).release()
        assert exporter.read(exporter.acquires) == {"tenant": 1, "tenant#2": 2}


def test_the_dashboard_and_the_alerts_query_only_what_is_published():
    exporter, folder = Prometheus(), ROOT / "docs" / "monitoring"
    with Pool(manager(), max_total=1, budget=Budget(1)) as pool, ThreadPool(1) as workers:
        exporter.add(pool)
        exporter.add(workers)
        published = {each.name for family in exporter.families() for each in family.samples}
    dashboard = json.loads((folder / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    alerts = re.findall(r"expr: (.*)", (folder / "alerts.yml").read_text())
    assert queries
    assert alerts
    for query in [*queries, *alerts, dashboard["templating"]["list"][-1]["query"]]:
        assert set() < set(re.findall(r"shardpool_\w+", query)) <= published, query


def test_only_pools_are_accepted(exporter):
    with pytest.raises(TypeError, match="a Django alias that uses one, not list"):
        exporter.add([])


def test_prometheus_publishes_every_other_figure():
    exporter = Prometheus()
    with Pool(manager(), name="db", min_idle=1, reservoir=Reservoir(1)) as pool:
        exporter.add(pool)
        use(pool, 2, at_once=3)
        now = pool.metrics()
        published = {family.name: family.samples for family in exporter.families()}
    for name in {
        field.name for field in fields(now) if not re.match("wait[s_]|seconds|backend", field.name)
    }:
        assert [sample.value for sample in published[f"shardpool_{name}"]] == [getattr(now, name)]


def test_the_budgets_limit_is_published_with_its_waits(exporter):
    with Pool(manager(), name="db", budget=Budget(9)) as pool:
        exporter.add(pool)
        assert exporter.read(exporter.budget) == {"db": 9}
        assert exporter.read(exporter.waits)["budget"] == 0


def test_a_group_leaves_out_a_worker_that_is_stopped_or_dead(tmp_path):
    printed = run_script(f"""
        import os, signal
        from shardpool import Pool
        from shardpool.integrations.prometheus import PoolCollector
        from tests.support.workloads import manager

        def scrape():
            [family] = [each for each in collector.collect() if each.name == "shardpool_acquires"]
            print(sorted(int(sample.value) for sample in family.samples))

        collector = PoolCollector(pool := Pool(manager()), group={str(tmp_path)!r})
        ready, done = os.pipe()
        if not (child := os.fork()):
            pool.acquire().release()
            os.write(done, b"x")
            signal.alarm(30)
            signal.pause()
        os.read(ready, 1)
        scrape()
        os.kill(child, signal.SIGSTOP)
        os.waitpid(child, os.WUNTRACED)
        scrape()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        scrape()
    """)
    assert printed.splitlines() == ["[0, 1]", "[0]", "[0]"]


def test_a_group_gives_the_thread_pools_of_every_worker(tmp_path):
    printed = run_script(f"""
        import os, signal
        from shardpool import ThreadPool
        from shardpool.integrations.prometheus import PoolCollector

        collector = PoolCollector(pool := ThreadPool(1), group={str(tmp_path)!r})
        ready, done = os.pipe()
        if not (child := os.fork()):
            list(pool.map(abs, range(7)))
            os.write(done, b"x")
            signal.alarm(30)
            signal.pause()
        os.read(ready, 1)
        [family] = [f for f in collector.collect() if f.name == "shardpool_threadpool_completed"]
        os.kill(child, signal.SIGKILL)
        print(sorted(int(sample.value) for sample in family.samples))
    """)
    assert printed == "[0, 7]"


def test_a_registry_refuses_a_second_collector():
    with pytest.raises(ValueError, match="Duplicated timeseries"):
        Prometheus().registry.register(PoolCollector())


def test_opentelemetry_counts_parked_connections_as_idle():
    exporter = OpenTelemetry()
    with Pool(manager(), min_idle=1, reservoir=Reservoir(4)) as pool, pool.acquire():
        exporter.add(pool)
        use(pool, at_once=3)
        assert exporter.read("db.client.connection.count") == {"idle": 3, "used": 1}
        assert list(exporter.read("shardpool.parked").values()) == [2]


def test_the_names_are_those_of_the_latest_conventions():
    from opentelemetry.semconv._incubating.attributes import db_attributes
    from opentelemetry.semconv._incubating.metrics import db_metrics

    exporter = OpenTelemetry()
    with Pool(manager(), max_total=1) as pool:
        exporter.add(pool)
        found = {name: each for name, each in exporter.metrics().items() if name.startswith("db.")}
    labels = [label for each in found.values() for label in each.data.data_points[0].attributes]
    assert found
    # The conventions have renamed `max` to `limit`, and the Python package may not have followed.
    assert set(found) <= {*map(str, vars(db_metrics).values()), "db.client.connection.limit"}
    assert all(label in vars(db_attributes).values() for label in labels)


def test_opentelemetry_follows_the_conventions():
    exporter = OpenTelemetry()
    with Pool(manager(), max_total=1) as pool, threads(1) as [other], pool.acquire():
        exporter.add(pool)
        for _ in range(2):
            with pytest.raises(PoolTimeout):
                pool.acquire(timeout=0)
        other.submit(use, pool)
        eventually(lambda: pool.metrics().waiting)
        found = {
            name: (
                metric.unit,
                metric.data.is_monotonic,
                [p.value for p in metric.data.data_points],
            )
            for name, metric in exporter.metrics().items()
            if name.startswith("db.")
        }
    assert found == {
        "db.client.connection.count": ("{connection}", False, [0, 1]),
        "db.client.connection.limit": ("{connection}", False, [1]),
        "db.client.connection.pending_requests": ("{request}", False, [1]),
        "db.client.connection.timeouts": ("{timeout}", True, [2]),
    }


GLOBAL_PROVIDER = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from shardpool import Manager, Pool
from shardpool.integrations.opentelemetry import instrument

class Plain(Manager):
    connect = object

early, late, explicit = (Pool(Plain(), name=name) for name in ("early", "late", "explicit"))
instrument(early)
provider = MeterProvider([reader := InMemoryMetricReader()])
metrics.set_meter_provider(provider)
instrument(late)
instrument(explicit, meter_provider=provider)
for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
    if metric.name == "shardpool.acquires":
        print(*(name for point in metric.data.data_points for name in point.attributes.values()))
"""


def test_pools_instrumented_before_and_after_the_global_provider_is_set():
    result = subprocess.run([sys.executable, "-c", GLOBAL_PROVIDER], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("early late explicit\n", "")
