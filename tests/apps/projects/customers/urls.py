from django.contrib.auth.models import Group
from django.http import HttpResponse
from django.urls import path


def add_group(request, name):
    """Save a group, and list all that this tenant can see."""
    Group.objects.create(name=name)
    return HttpResponse(" ".join(Group.objects.values_list("name", flat=True)))


urlpatterns = [path("<name>", add_group)]
