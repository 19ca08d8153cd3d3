"""An index such as `t - 1` is a tensor, but follows from a loop's own. So `x[t - 1]` can be a plain view."""

import operator
from collections.abc import Callable, Sequence

from ..ir.graph import Node
from ..ir.sizes import Size
from ..ir.types import int64

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_DEEPEST = 16


def position_of(
    node: Node, inputs: Sequence[Node], given: Callable[[int], Size | None], depth: int = _DEEPEST
) -> Size | None:
    """The value of a functional node, as a polynomial. `given` has that of each input."""
    if node.type.dtype is not int64 or node.type.size != 1 or not depth:
        return None
    if node.op in ("full", "input"):
        return node.attrs["value"] if node.op == "full" else given(inputs.index(node))
    if node.op not in (*_ARITHMETIC, "view"):
        return None
    operands = [position_of(arg, inputs, given, depth - 1) for arg in node.args]
    if any(operand is None for operand in operands):
        return None
    return operands[0] if node.op == "view" else _ARITHMETIC[node.op](*operands)  # type: ignore[operator]
