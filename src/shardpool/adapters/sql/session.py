"""What a borrower has done to one connection."""

from ..._errors import PoolError
from .catalog import Catalog
from .effects import CHANGES_SCHEMA, CHANGES_SESSION, COMMITS, ROLLS_BACK, WRITES


class Session:
    """Says whether a session must be cleaned, and whether its borrower has lost writes.

    Tell it of each statement: `sending`, and then `succeeded` or `failed`. A driver's `commit()`
    and `rollback()` are statements too. Only whoever is using the connection reads or writes it.
    """

    __slots__ = ("catalog", "effects", "unsaved", "lost", "_error_type")

    def __init__(self, catalog: Catalog, error_type: type[Exception] = PoolError) -> None:
        """`error_type` should be both a `PoolError` and the driver's, which hosts catch."""
        self.catalog = catalog
        self._error_type = error_type
        self.effects = 0
        """Those of all that the borrower has sent. Add `UNKNOWN` for what was not seen."""
        self.unsaved = False
        """Whether a write has succeeded in the transaction that is open."""
        self.lost: BaseException | None = None
        """The error at which the server undid such writes, until the borrower rolls back."""

    @property
    def changed(self) -> bool:
        """Whether the session may differ from what the borrower was given."""
        return bool(self.effects & CHANGES_SESSION)

    def sending(self, effects: int) -> None:
        """Raises in place of a statement that would save later writes without the lost ones."""
        if self.lost and effects & self.catalog.refused_after_loss and not effects & ROLLS_BACK:
            self.require_nothing_lost()
        self.effects |= effects

    def succeeded(self, effects: int, in_transaction: bool) -> None:
        if effects & ROLLS_BACK:
            self.lost = None
        self.unsaved = in_transaction and (self.unsaved or bool(effects & WRITES))

    def failed(self, effects: int, error: BaseException, *, undone: bool) -> None:
        """`undone` says that the transaction is over, or can only be rolled back."""
        if not undone:
            return
        if effects == COMMITS:  # Its error tells the borrower what was lost, who may try again.
            self.unsaved = False
        elif self.unsaved and self.lost is None:
            self.lost = error

    def require_nothing_lost(self) -> None:
        """Call it before a block's commit."""
        if (cause := self.lost) is not None:
            said = str(cause).partition("\n")[0]
            raise self._error_type(
                "not committed: the transaction's writes were lost at an error that was caught, "
                f"{type(cause).__name__}: {said}. Roll back after it, or use a savepoint"
            ) from cause

    def clear(self) -> None:
        """Forget the borrower, once its transaction is over."""
        if self.effects & CHANGES_SCHEMA:
            self.catalog.expire()
        self.effects, self.unsaved, self.lost = 0, False, None
