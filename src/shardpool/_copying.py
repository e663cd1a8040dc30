"""What it means to copy a pool or a budget."""

from typing import Any, Self


class NeverCopied:
    """A copy is the object itself.

    Frameworks copy their settings. A real copy would double a limit, or share the original's state
    and close it on being collected.
    """

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a {type(self).__name__} cannot be pickled: make one in each process")
