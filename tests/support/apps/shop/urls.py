from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from shop.models import Order


def place(request, number):
    """Keep an order with an even number, and roll back one with an odd number."""
    with transaction.atomic():
        Order.objects.create(number=number)
        transaction.set_rollback(number % 2 == 1)
    return HttpResponse(str(Order.objects.filter(number=number).count()))


urlpatterns = [path("place/<int:number>", place)]
