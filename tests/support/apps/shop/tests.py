"""Run by `manage.py test`, not by pytest."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from django.db import connection, connections
from django.test import TestCase, TransactionTestCase, override_settings

from shop.models import Order


def value(statement, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


class InsideATransaction(TestCase):
    def test_uses_the_test_database(self):
        assert value("select current_database()") == connection.settings_dict["NAME"]
        assert connection.settings_dict["NAME"].startswith("test_")

    def test_a_view_commits_and_rolls_back(self):
        assert self.client.post("/place/2").content == b"1"
        assert self.client.post("/place/3").content == b"0"


class Committing(TransactionTestCase):
    databases = frozenset({"default", "replica"})

    def test_threads_use_the_test_database(self):
        with ThreadPoolExecutor(3) as executor:
            list(executor.map(lambda number: Order.objects.create(number=number), range(9)))
        assert Order.objects.count() == 9

    def test_a_mirror_uses_a_test_database(self):
        assert value("select current_database()", "replica").startswith("test_")

    def test_new_connections_follow_the_time_zone(self):
        with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
            connection.close()
            assert value("show timezone") == "Asia/Tokyo"
            assert isinstance(value("select now()"), datetime)
        connection.close()
        assert value("show timezone") == "UTC"
