"""The site that `wagtail start mysite` makes, moved to PostgreSQL."""

from mysite.settings.dev import *

from pool_settings import *

INSTALLED_APPS += ["django.contrib.postgres", *POOL_APPS]
