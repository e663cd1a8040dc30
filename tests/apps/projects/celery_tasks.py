import os

from celery import Celery
from django.db import transaction

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@app.task
def add_group(number):
    """Save a group, unless its number is a multiple of 3, and say whether it is there."""
    from django.contrib.auth.models import Group

    with transaction.atomic():
        Group.objects.create(name=number)
        transaction.set_rollback(number % 3 == 0)
    return Group.objects.filter(name=number).exists()
