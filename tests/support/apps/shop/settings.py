import os

SECRET_KEY = "only for tests"
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = ["shop.apps.Shop"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"

_database = {
    "ENGINE": "shardpool.integrations.django",
    "NAME": os.environ["PGDATABASE"],
    "OPTIONS": {"pool": {"max_total": 4, "acquire_timeout": 20}},
}
DATABASES = {"default": _database, "replica": _database | {"TEST": {"MIRROR": "default"}}}
