"""Which pieces of a WSGI body may go to the server before the commit. There is no I/O here."""

import math

from shardpool.integrations._http import body_length

SPARE_PIECES = 8
"""How many pieces that no client will get are read, in the hope that the body ends."""


class Pieces:
    """Follows one body, and holds back the piece that would complete the response.

    A response that has no body is complete with its headers, which some servers send at an empty
    piece. So all of it is held back, even if the request has yet to ask for a connection.
    """

    __slots__ = ("last", "holding", "complete", "enough", "_head", "_bodiless", "_left", "_spare")

    def __init__(self, code: int, content_length: str | None, *, head: bool) -> None:
        self._left = body_length(code, content_length)
        self._head = head
        self._bodiless = head or self._left == 0
        self._spare = SPARE_PIECES
        self.last: list[bytes] = []  # What the server gets after the commit.
        self.holding = False  # Nothing more goes to the server before the commit.
        self.complete = False  # The server has all that the client needs.
        self.enough = False  # The body may be endless, and none of the rest is wanted.

    def admit(self, piece: bytes, *, leased: bool, written: bool = False) -> bool:
        """Say whether `piece`, which was yielded or `written`, may go to the server now."""
        if self.complete:
            return True
        if self._head and self._left == math.inf:
            self._spare -= SPARE_PIECES if piece and not written else 1
        elif piece and self._left <= 0:
            self._spare -= 1
        self.enough = self._spare <= 0
        self._left -= len(piece)
        if self._bodiless:
            self.holding = True
        elif self._left <= 0 and not self.holding:
            if leased:
                self.holding, self.last = True, [piece]
            else:
                self.complete = True
        return not self.holding
