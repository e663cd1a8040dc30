"""PostgreSQL connection strings."""

import re


def postgres_address(option: str, value: object) -> str:
    """Settle a connection string. SQLAlchemy's `postgresql+driver://` means `postgresql://`.

    libpq would refuse that spelling with an error that quotes it, password and all.
    """
    if not isinstance(value, str):
        kind = type(value).__name__
        raise TypeError(f"{option} must be a string or a function that returns one, not {kind}")
    return re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", value.strip())
