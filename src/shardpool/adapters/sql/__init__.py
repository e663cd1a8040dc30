"""What a borrower's SQL leaves behind, for every manager and adapter. Nothing here does I/O.

A `Catalog` gives the effects of a statement on one database, and a `Session` adds them up for one
connection. Only what is known to be harmless counts as harmless: a wrong guess in that direction
costs a round trip, and one in the other would leak a role or a tenant.
"""

from .catalog import Catalog, Definition
from .effects import (
    CHANGES_SCHEMA,
    CHANGES_SESSION,
    COMMITS,
    LOCKS,
    RECALLS,
    ROLLS_BACK,
    UNKNOWN,
    WRITES,
)
from .session import Session

__all__ = [
    "Catalog",
    "Definition",
    "Session",
    "WRITES",
    "LOCKS",
    "CHANGES_SESSION",
    "CHANGES_SCHEMA",
    "RECALLS",
    "COMMITS",
    "ROLLS_BACK",
    "UNKNOWN",
]
