"""A kernel whose body is one `callback`. It is no dispatch: the host function calls into a Python module."""

from collections.abc import Mapping
from typing import NamedTuple

from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.primitives.callbacks import Callback
from compiled_grad.ir.types import Type

from .commands import RESOURCE, Range
from .mlir import Writer

MODULE = "python"


class Site(NamedTuple):
    """One function of that module. It takes a buffer and an offset for each operand, then for each result."""

    function: Callback
    operands: list[Type]
    results: tuple[Type, ...]
    read: list[int]  # the positions of the results that anything reads: only those have a buffer

    @property
    def types(self) -> list[Type]:
        return [*self.operands, *(self.results[position] for position in self.read)]

    @property
    def signature(self) -> str:
        return ", ".join([RESOURCE, "i64"] * len(self.types))


def callback_in(kernel: Graph) -> Node | None:
    return next((node for node in kernel.nodes if node.op == "callback"), None)


def needs_python(callback: Node, where: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{callback.attrs['function'].name}` runs in Python, which {where} cannot call",
        (callback.location, "applied here"),
        help="write it with tensor ops, or apply it outside",
    )


def emit_callback(writer: Writer, number: int, body: Graph, ranges: Mapping[Node, Range]) -> Site:
    """Each operand and result is a whole buffer."""
    callback = callback_in(body)
    assert callback
    written = {node.args[1].attrs["position"]: node.args[0] for node in body.nodes if node.is_writer}
    site = Site(
        callback.attrs["function"], [arg.type for arg in callback.args], callback.type.results, list(written)
    )
    arguments = []
    for view in (*callback.args, *written.values()):
        resource, offset, _ = ranges[view.args[0]]
        arguments += [resource, writer.pure(f"arith.index_cast {writer.index(offset)} : index to i64")]
    writer.line(f"util.call @{MODULE}.f{number}({', '.join(arguments)}) : ({site.signature}) -> ()")
    return site


def declarations(sites: list[Site]) -> list[str]:
    return [f"util.func private @{MODULE}.f{number}({site.signature})" for number, site in enumerate(sites)]
