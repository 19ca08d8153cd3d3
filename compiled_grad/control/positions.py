"""An index such as `t - 1` is a tensor, but follows from a loop's own. So `x[t - 1]` can be a plain view."""

import operator
from collections.abc import Callable, Sequence

from ..ir.graph import Node
from ..ir.sizes import Size, at_most, loop_indices, slope, substitute, symbols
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


def highest(size: Size) -> Size | None:
    """A bound over all iterations that is never negative, if the size moves one way with each index."""
    while indices := loop_indices([size]):
        index, step = indices[0], slope(size, indices[0])
        if step is None or not (at_most(0, step) or at_most(step, 0)):
            return None
        size = substitute(size, {index: index.times - 1 if at_most(0, step) else 0})
    least = substitute(size, dict.fromkeys(symbols([size]), 1))
    return bound if at_most(0, bound := size - min(int(least), 0)) else None
