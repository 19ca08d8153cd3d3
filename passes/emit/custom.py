"""A kernel whose body is one `call`. The target has the code for it.

A `CustomKernel`'s `emit(scalars, operands, results, attrs)` gets a `Vectors` of one lane, a `Strided` for
each operand and for each result, or None for a result that nobody reads, and the call's attributes.
It writes its loops, and returns the number of its workgroups and a rough estimate of its cycles.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.errors import CompilerError
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import DType

from .vectors import Memory, Vectors


class Strided(NamedTuple):
    """A tensor in a kernel's memory. An operand may have any strides, and a result is contiguous."""

    memory: Memory
    layout: Layout
    dtype: DType

    def address(self, *index: Size) -> Size:
        steps = zip(index, self.layout.strides, strict=True)
        return self.layout.offset + sum(position * stride for position, stride in steps)


def call_in(kernel: Graph) -> Node | None:
    return next((node for node in kernel.nodes if node.op == "call"), None)


def emit_call(
    scalars: Vectors, body: Graph, memories: Mapping[Node, Memory], offsets: Mapping[Node, Size]
) -> Callable[[], tuple[int, int]]:
    def strided(view: Node) -> Strided:
        buffer, layout = view.as_view()
        return Strided(memories[buffer], layout._replace(offset=offsets[view]), view.type.dtype)

    call = call_in(body)
    assert call
    if not (kernel := scalars.writer.target.kernel_for(call)):
        raise CompilerError(f"the target has no kernel for this `{call.attrs['name']}`", (call.location, ""))
    written = {node.args[1].attrs["position"]: strided(node.args[0]) for node in body.nodes if node.is_writer}
    results = [written.get(position) for position in range(len(call.type.results))]
    return partial(kernel.emit, scalars, list(map(strided, call.args)), results, call.attrs)
