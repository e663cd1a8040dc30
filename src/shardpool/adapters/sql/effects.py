"""What a statement may do, as bits to combine. One with none reads, and leaves nothing.

They are plain numbers, since every statement tests them and `enum.Flag` is ten times as slow.
"""

WRITES = 1
"""It changes data, which a rollback would lose."""

LOCKS = 2
"""It leaves something until its transaction ends: a lock, a savepoint, a cursor, `SET LOCAL`."""

CHANGES_SESSION = 4
"""It leaves something that outlasts its transaction: a role, a setting, a temporary table."""

CHANGES_SCHEMA = 8
"""It defines something that can change what other statements do, such as a trigger."""

RECALLS = 16
"""It reads what an earlier statement left in the session, as `lastval()` does."""

COMMITS = 32

ROLLS_BACK = 64
"""It undoes the transaction, or goes back to a savepoint."""

UNKNOWN = WRITES | LOCKS | CHANGES_SESSION
"""What must be assumed of a statement that is not understood, or not seen."""
