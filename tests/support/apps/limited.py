"""A Django project in one file. It logs in as the role that has its database's name."""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path
from prometheus_client import CollectorRegistry, generate_latest

from shardpool import Budget
from shardpool.integrations.prometheus import PoolCollector

budget = Budget(15, path=os.environ["BUDGET"]) if "BUDGET" in os.environ else None
database = {
    "ENGINE": "shardpool.integrations.django",
    "NAME": os.environ["PGDATABASE"],
    "USER": os.environ["PGDATABASE"],
    "OPTIONS": {"pool": {"max_size": 8, "budget": budget}},
}
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES={"default": database})


def slow(request):
    with connection.cursor() as cursor:
        cursor.execute("select pg_sleep(0.05)")
    return HttpResponse(str(os.getpid()))


def metrics(request):
    return HttpResponse(generate_latest(registry))


urlpatterns = [path("", slow), path("metrics", metrics)]
application = get_wsgi_application()
registry = CollectorRegistry()
registry.register(
    PoolCollector(connection.pool.shardpool, group=f"{os.environ['PGPORT']}/{database['NAME']}")
)
