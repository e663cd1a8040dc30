import warnings

from django.apps import AppConfig
from django.db import connection


class Shop(AppConfig):
    name = "shop"

    def ready(self):
        # Django advises against this, but projects do it. It fills the pool with connections to
        # the real database before the test runner can change the name.
        with warnings.catch_warnings(action="ignore"), connection.cursor() as cursor:
            cursor.execute("select 1")
