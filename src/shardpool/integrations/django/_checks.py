"""System checks for settings with which the pool would mislead a tool, or not be used at all."""

from typing import Any

from django.apps import apps
from django.core import checks
from django.db import connections

_APP = __package__
_STOCK = {_APP: "django.db.backends.postgresql", f"{_APP}.mysql": "django.db.backends.mysql"}
_CHOOSE_BY_ENGINE = "dbbackup", "django_extensions"


def check_databases(**_: Any) -> list[Any]:
    found = []
    for alias in connections:
        wrapper = connections[alias]
        if stock := _STOCK.get(wrapper.settings_dict["ENGINE"]):
            found += [
                checks.Warning(
                    f"{tool} goes by the ENGINE of {alias!r}, and does not know this one.",
                    hint=f"Set it to {stock!r}, and add {_APP!r} to INSTALLED_APPS.",
                    id="shardpool.W001",
                )
                for tool in filter(apps.is_installed, _CHOOSE_BY_ENGINE)
            ]
        pooled = hasattr(wrapper, "_database_pool")
        if apps.is_installed(_APP) and wrapper.vendor in ("postgresql", "mysql") and not pooled:
            found.append(
                checks.Warning(
                    f"The database {alias!r} has no pool.",
                    hint="Its backend must be built on Django's own, on psycopg 3 or PyMySQL.",
                    id="shardpool.W002",
                )
            )
    return found
