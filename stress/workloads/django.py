"""Random Django requests from 32 threads on 2 connections, while the server restarts.

Each request first runs on Django's own backend, with a connection of its own. On the pool it must
then see the same at every step, and leave the same rows. Only a restart may cut it short.

    python -m stress.workloads.django [--short] [--database postgresql|mysql] [--seed N]
"""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import django
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import Error, InterfaceError, OperationalError, connections, models, transaction

from tests.support.servers import HOST, MariaDB, Postgres, wait_until

THREADS, CONNECTIONS = 32, 2
ENGINE = "shardpool.integrations.django"

# `{n}` is the request's number. A step with several statements runs them in one transaction.
POSTGRESQL = {
    "set up": [
        "create table item (id serial primary key, request int, n int, unique (request, n))",
        "create function set_tenant(text) returns text language sql"
        " as $$ select set_config('app.tenant', $1, false) $$",
    ],
    "reads": [
        ["select coalesce(current_setting('app.tenant', true), '')"],
        ["show lock_timeout"],
        ["select objid from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"],
        ["select * from scratch"],
        [
            "insert into item (request) values ({n})",
            "select request from item where id = lastval()",
        ],
    ],
    "changes": [
        ["set app.tenant = '{n}'"],
        ["/* a comment */ SET lock_timeout = '1{n}s'"],
        ["select set_tenant('f{n}')"],
        ["select pg_try_advisory_lock({n})"],
        ["create temporary table scratch as select {n} as n"],
    ],
}
MYSQL = {
    "set up": [
        "create table item"
        " (id int auto_increment primary key, request int, n int, unique (request, n))",
        "create function set_tenant(t text) returns text deterministic return @tenant := t",
    ],
    "reads": [
        ["select @tenant"],
        ["select @@lock_wait_timeout"],
        ["select is_used_lock('l{n}') = connection_id()"],
        ["select * from scratch"],
        ["select request, n from item where id = last_insert_id()"],
    ],
    "changes": [
        ["set @tenant = '{n}'"],
        ["/* a comment */ SET lock_wait_timeout = 1{n}"],
        ["select set_tenant('f{n}')"],
        ["select get_lock('l{n}', 0)"],
        ["create temporary table scratch as select {n} as n"],
    ],
}


class Undo(Exception):
    """Leaves an `atomic` block, so that it rolls back."""


class Request:
    """Takes the same steps on any alias, and lists what it saw."""

    def __init__(self, item, sql, alias, seed, number):
        self.sql, self.alias, self.number = sql, alias, number
        self.items = item.objects.using(alias).filter(request=number).order_by("n")
        self.random = random.Random(f"{seed} {number}")
        self.seen, self.lost = [], None

    def run(self):
        request_started.send(None)
        try:
            with connections[self.alias].wrap_database_errors:  # Django wraps no `cursor.close()`.
                self.steps(10)
        except (OperationalError, InterfaceError) as error:
            self.lost = error
        finally:
            request_finished.send(None)
        return self

    def steps(self, most):
        usual = self.read, self.write, self.write, self.ask, self.ask, self.pause
        rare = self.change, self.iterate, self.block
        for _ in range(self.random.randint(1, most)):
            step = self.random.choice(usual + rare if most > 1 else usual)
            try:
                self.seen.append((step.__name__, step()))
            except Error as error:
                if isinstance(error, InterfaceError) or self.is_loss(error):
                    raise
                self.seen.append((step.__name__, type(error).__name__))
                if connections[self.alias].in_atomic_block:
                    raise Undo from error

    def is_loss(self, error):
        return isinstance(error, OperationalError) and "already exists" not in str(error)

    def read(self):
        return list(self.items.values_list("n", flat=True))

    def write(self):
        return self.items.create(request=self.number, n=self.random.randrange(12)).n

    def ask(self):
        return self.send(self.random.choice(self.sql["reads"]))

    def change(self):
        return self.send(self.random.choice(self.sql["changes"]))

    def pause(self):
        time.sleep(0.002)

    def iterate(self):
        return [(item.n, self.items.count()) for item in self.items.iterator(chunk_size=1)]

    def block(self):
        wrapper = connections[self.alias]
        with suppress(Undo), transaction.atomic(self.alias):
            connection = wrapper.connection
            transaction.on_commit(lambda: self.seen.append("committed"), self.alias)
            self.steps(3)
            if self.random.random() < 0.3:
                raise Undo
        if wrapper.needs_rollback or wrapper.connection is not connection:
            raise InterfaceError("the rollback failed, which Django keeps to itself")

    def send(self, statements):
        if len(statements) > 1:
            with transaction.atomic(self.alias):
                return [self.send([statement]) for statement in statements]
        with connections[self.alias].cursor() as cursor:
            cursor.execute(statements[0].format(n=self.number))
            return cursor.description and list(cursor.fetchall())


def set_up(server, vendor):
    """Configure Django with the aliases "default", which is its own backend, and "pooled"."""
    login = {"HOST": HOST, "PORT": server.port, "USER": server.user, "PASSWORD": server.password}
    if vendor == "mysql":
        import shardpool.integrations.django.mysql.base  # noqa: F401 (it stands in for mysqlclient)

        login, engine = login | {"NAME": "mysql"}, f"{ENGINE}.mysql"
    else:
        login, engine = login | {"NAME": "postgres"}, ENGINE
    pool = {"max_total": CONNECTIONS, "acquire_timeout": 120}
    own = login | {"ENGINE": f"django.db.backends.{vendor}"}
    pooled = login | {"ENGINE": engine, "OPTIONS": {"pool": pool}}
    settings.configure(DATABASES={"default": own, "pooled": pooled})
    django.setup()

    class Item(models.Model):
        request, n = models.IntegerField(), models.IntegerField(null=True)

        class Meta:
            app_label, db_table = "stress", "item"

    return Item


def administer(*statements):
    with connections["default"].cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        rows = cursor.description and cursor.fetchall()
    connections["default"].close()
    return rows


def take_rows():
    """Empty the table, and give each request's rows."""
    by_request = {}
    for request, n in administer("select request, n from item order by n"):
        by_request.setdefault(request, []).append(n)
    administer("delete from item")
    return by_request


def faults_of(server, vendor, seed, count, restarts):
    item, sql = set_up(server, vendor), MYSQL if vendor == "mysql" else POSTGRESQL
    administer(*sql["set up"])
    outages = []  # The main thread adds an entry as each begins, and another as it ends.

    def serve(alias, number):
        before = len(outages)
        request = Request(item, sql, alias, seed, number).run()
        request.met_a_restart = before % 2 or before != len(outages)
        return request

    with ThreadPoolExecutor(THREADS) as threads:
        expected = list(threads.map(serve, ["default"] * count, range(count)))
        expected_rows = take_rows()
        jobs = [threads.submit(serve, "pooled", number) for number in range(count)]
        for turn in range(1, restarts + 1):
            wait_until(jobs[count * turn // (restarts + 1)].done, "requests to be served", 300)
            outages.append("begins")
            server.restart()
            outages.append("ends")
        served = [job.result() for job in jobs]
        pool = connections["pooled"].pool
        pool = getattr(pool, "shardpool", pool)
        if holders := pool.holders():
            yield f"connections are still held: {holders}"
    rows, cut_short = take_rows(), sum(bool(request.lost) for request in served)
    for number, (own, ours) in enumerate(zip(expected, served, strict=True)):
        if own.lost or (ours.lost and not ours.met_a_restart):
            yield f"request {number} failed with the server up: {own.lost or ours.lost}"
        elif ours.seen != (own.seen[: len(ours.seen)] if ours.lost else own.seen):
            yield f"request {number} saw {ours.seen}, and alone {own.seen}"
        elif not ours.lost and rows.get(number) != expected_rows.get(number):
            yield f"request {number} left {rows.get(number)}, and alone {expected_rows.get(number)}"
    if cut_short > count // 2:
        yield "too few requests ran to their end"
    steps, pins = sum(len(request.seen) for request in served), pool.metrics().pins
    print(f"{vendor}, seed {seed}: {count} requests, {steps} steps, {pins} pins", end=", ")
    print(f"{restarts} restarts, which cut {cut_short} short")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=["postgresql", "mysql"], default="postgresql")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--short", action="store_true", help="200 requests, and not 3,000")
    options = parser.parse_args()
    size = (200, 1) if options.short else (3000, 5)
    with MariaDB() if options.database == "mysql" else Postgres() as server:
        faults = list(faults_of(server, options.database, options.seed, *size))
    sys.exit("\n".join([*faults[:10], f"{len(faults)} faults"]) if faults else 0)


if __name__ == "__main__":
    main()
