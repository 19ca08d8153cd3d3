"""Stamps that change with what compiled functions depend on, so that one comparison tells."""


class Stamp:
    __slots__ = ("now",)

    def __init__(self) -> None:
        self.now = object()

    def renew(self) -> None:
        self.now = object()


structure = Stamp()  # a module's attribute was set, or a captured tensor got other memory, flags or history
gradients = Stamp()  # a captured tensor's `grad_stamp` changed


class Watched:
    """An object that announces changes to its attributes, so a compiled call need not look at them.

    Tensors that a compiled function leaves on one are outputs, bound again on each call.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if vars(self).get(name, self) is not value:
            structure.renew()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        structure.renew()
        super().__delattr__(name)
