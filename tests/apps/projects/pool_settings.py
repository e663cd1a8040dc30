"""What the Django sites share. Only the last lines depend on the pool."""

import os

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["PGDATABASE"],
        "HOST": os.environ["PGHOST"],
        "PORT": os.environ["PGPORT"],
        "USER": os.environ["PGUSER"],
        "PASSWORD": os.environ["PGPASSWORD"],
    }
}
size = int(os.environ.get("POOL_SIZE", "2"))

if os.environ["POOL"] == "usual":
    DATABASES["default"]["OPTIONS"] = {"pool": {"min_size": 1, "max_size": size, "timeout": 30}}
    POOL_APPS = []
else:
    DATABASES["default"]["OPTIONS"] = {"pool": {"max_total": size, "acquire_timeout": 30}}
    POOL_APPS = ["shardpool.integrations.django"]
