"""A Django view with one query, on the pool that `POOL` names, of `SIZE` connections."""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

OURS, SIZE = os.environ["POOL"] == "shardpool", int(os.environ["SIZE"])
login = conninfo_to_dict(os.environ["DATABASE_URL"])
database = {
    "ENGINE": "shardpool.integrations.django" if OURS else "django.db.backends.postgresql",
    "NAME": login.pop("dbname"),
    "OPTIONS": login | {"pool": {"min_size": SIZE, "max_size": SIZE}},
}
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES={"default": database})


def view(request):
    with connection.cursor() as cursor:
        cursor.execute("select 'answer'")
        return HttpResponse(answer := cursor.fetchone()[0], headers={"Content-Length": len(answer)})


urlpatterns = [path("", view)]
app = get_wsgi_application()
