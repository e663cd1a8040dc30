"""Publish one page, and leave another as a draft."""

import django

django.setup()

from home.models import HomePage

home = HomePage.objects.get()
for title in "Otters", "Badgers":
    home.add_child(instance=HomePage(title=title, live=False))
page = HomePage.objects.get(title="Otters")
page.title = "Otters of the north"
page.save_revision().publish()
