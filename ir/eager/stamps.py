"""Stamps that change with what compiled functions depend on, so that one comparison tells."""


class Stamp:
    """A token that is replaced whenever something changes."""

    __slots__ = ("now",)

    def __init__(self) -> None:
        self.now = object()

    def renew(self) -> None:
        self.now = object()


structure = Stamp()  # a captured tensor got other memory, flags or history
gradients = Stamp()  # a captured tensor's `grad_stamp` changed
