from pool_settings import *

INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "dbbackup", *POOL_APPS]
STORAGES = {
    "dbbackup": {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"location": "backups"},
    }
}
