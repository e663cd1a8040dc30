from pool_settings import *

INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", *POOL_APPS]
