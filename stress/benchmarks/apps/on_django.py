"""Two Django views, on the pool that `POOL` names, of `SIZE` connections. `VIEW` chooses one."""

import os
import time

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import models
from django.http import HttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

POOL, SIZE = os.environ["POOL"], int(os.environ["SIZE"])
login = conninfo_to_dict(os.environ["DATABASE_URL"])
database = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": login.pop("dbname"),
    "OPTIONS": login,
}
if POOL in ("PgBouncer", "no pool"):  # Each thread keeps a connection, to the proxy or the server.
    database |= {"CONN_MAX_AGE": None, "DISABLE_SERVER_SIDE_CURSORS": True}
else:
    login["pool"] = {"min_size": SIZE, "max_size": SIZE}
    if POOL == "shardpool, session mode":
        login["pool"]["pool_mode"] = "session"
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": database},
    INSTALLED_APPS=["shardpool.integrations.django"] if POOL.startswith("shardpool") else [],
)
app = get_wsgi_application()


class AccessMethod(models.Model):
    """A small table that every database has."""

    amname = models.TextField(primary_key=True)
    amtype = models.TextField()

    class Meta:
        app_label, db_table = "benchmark", "pg_am"


def reads(request):
    for name in "heap", "btree", "hash":
        AccessMethod.objects.get(pk=name)
    return HttpResponse("answer", headers={"Content-Length": 6})


def waits(request):
    AccessMethod.objects.get(pk="heap")
    time.sleep(0.05)  # as for another service
    AccessMethod.objects.get(pk="btree")
    return HttpResponse("answer", headers={"Content-Length": 6})


urlpatterns = [path("", {"reads": reads, "waits": waits}[os.environ["VIEW"]])]
