"""Graphs that show whether a device would give wrong results. Each runs before the device is trusted."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..ir import Graph, parse
from ..ir.types import Array, bfloat16

_LONG_LOOP = """version 2
graph() {
  %total = full value=0, type=int64[1]
  %counted = iota size=70001
  %zeros = div %counted, 70001, unchecked=true
  write %total, 1, %zeros, accumulate=true, unchecked=true  # one thread adds them all
  %ok = eq %total[0], 70001
  check %ok, %total[0], kind="runtime", message="this Vulkan driver cuts loops short", help="use a newer one"
}"""
# Between them they pack each operand in both ways, end inside a tile, and go through several slabs.
_NARROW_PRODUCTS = """version 2
graph(%narrow: bfloat16[70, 1101]) {
  %x = cast %narrow, dtype=float32
  %rows = view %x, layout=layout([70, 1, 1101], [1101, 0, 1], 0)
  %other_rows = view %x, layout=layout([1, 70, 1101], [0, 1101, 1], 0)
  %columns = view %x, layout=layout([90, 70, 1], [1, 1101, 0], 0)
  %other_columns = view %x, layout=layout([1, 70, 90], [0, 1101, 1], 0)
  %of_rows = contract %rows, %other_rows, axes=[2]
  %of_columns = contract %columns, %other_columns, axes=[1]
  return %of_rows, %of_columns
}"""


@cache
def long_loop() -> Graph:
    """Old versions of Mesa's software driver end a thread's loops after 65,535 iterations, without a word."""
    return parse(_LONG_LOOP, "<self-test>")


def narrow_products() -> Graph:
    """Products of bfloat16 that test the kernels for AMX, which have run only under an emulator."""
    return parse(_NARROW_PRODUCTS, "<self-test>")


def multiplies_exactly(compiled: Callable[[Array], list[Array]]) -> bool:
    """Whether the compiled `narrow_products` is right. No sum of such small whole numbers is rounded."""
    x = np.arange(70 * 1101).reshape(70, 1101) ** 2 % 199 - 99
    found, expected = compiled(x.astype(bfloat16.numpy)), (x @ x.T, x[:, :90].T @ x[:, :90])
    return all(np.array_equal(a.squeeze(), b) for a, b in zip(found, expected))
